# Generation as the authors ran it: the prompt is truncated at 512 tokens, which can remove its final cue.
extends: generation.yaml
name: spoiling-uncued
steps:
  whole: "Answer the following question based on the given context:\nquestion: {{ steps.question }}\ncontext: {{ steps.context }}\nanswer:"
prompts:
  p1: null
  uncued:
    user: "{{ steps.whole }} "
    fit: {cut: steps.whole, tokens: 512, tokenizer: google/flan-t5-large}
