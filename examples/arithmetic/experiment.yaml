# Numbers. The problems are invented, and model-labelled.
name: arithmetic
task:
  type: number
datasets:
  problems:
    test: problems.jsonl
    input: problem
    gold: solution
    extract: "#### (.+)" # the gold number is at the end of the worked solution
prompts:
  direct: "{{ input }} Reply with the number alone."
  reasoned: "{{ input }} Think step by step, then give the answer."
models:
  flan-t5-base: local/google/flan-t5-base
