# Multiple choice by log-likelihood. The sentences are invented, and model-labelled.
name: likelihood
task:
  type: choice
  method: likelihood # the prediction is the most likely continuation of the prompt
datasets:
  endings:
    test: endings.csv
    input: beginning
    options: [a, b, c]
    gold: answer
prompts:
  plain: "{{ input }}"
models:
  smollm2: local/HuggingFaceTB/SmolLM2-135M-Instruct
