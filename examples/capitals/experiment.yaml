# Free text, with several right answers. The questions are model-labelled.
name: capitals
task:
  type: text
  metrics: [exact_match, token_f1, chrf, rougeL]
datasets:
  capitals:
    test: capitals.jsonl
    input: question
    gold: answers
prompts:
  chat:
    system: Answer with a name and nothing else.
    user: "{{ input }}"
models:
  smollm2: local/HuggingFaceTB/SmolLM2-135M-Instruct
shots: [0, 3]
