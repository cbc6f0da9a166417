# The generation experiment, run on a chat API. flan-t5-large still rephrases the posts.
extends: generation.yaml
name: spoiling-chat
task:
  partial: false
models:
  flan-t5-large: null # reasoning models reject its temperature, and need a larger max_tokens
  chat: openai/gpt-6-luna # --model ID replaces it
