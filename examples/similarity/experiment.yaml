# Regression on a rating scale. The sentence pairs are invented, and model-labelled.
name: similarity
task:
  type: regression
  range: [0, 5] # or ordered labels: `labels: [unrelated, related, equivalent]`
datasets:
  pairs:
    test: pairs.csv
    input: first
    gold: similarity
prompts:
  direct: |
    How similar in meaning are these sentences, from 0 (unrelated) to 5 (equivalent)? Reply with the number alone.
    Sentence 1: {{ input }}
    Sentence 2: {{ row.second }}
models:
  flan-t5-base: local/google/flan-t5-base
