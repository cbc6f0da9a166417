# Expressions, compared by equivalence. The problems are invented, and model-labelled.
name: math
task:
  type: math
datasets:
  problems:
    test: problems.jsonl
    input: problem
    gold: answer
prompts:
  direct: "{{ input }} Reply with the answer alone."
  reasoned: '{{ input }} Think step by step, and put the final answer in \boxed{}.'
models:
  flan-t5-base: local/google/flan-t5-base
