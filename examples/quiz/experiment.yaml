# Multiple choice. The questions are invented, and model-labelled.
name: quiz
task:
  type: choice
  shuffle: true # each seed shows the options in a different order
datasets:
  quiz:
    test: questions.csv
    input: question
    options: [right, wrong1, wrong2, wrong3]
    gold: right
prompts:
  plain: |
    {{ input }}
    {{ options }}
    Answer with the letter.
models:
  flan-t5-base: local/google/flan-t5-base
seeds: [1, 2]
