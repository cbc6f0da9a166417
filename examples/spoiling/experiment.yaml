# Every component of the system as an axis, and the best of them for each type of spoiler.
extends: generation.yaml
name: spoiling
steps:
  found:
    extract: "{{ steps.context }}"
    query: "{{ steps.question }}"
    model:
      id: local/deepset/roberta-base-squad2
      params: {max_tokens: 30, window: 512}
    variants:
      span: {}
      spans: {top: 5, order: text}
      sentence: {unit: sentence}
      sentences: {unit: sentence, top: 3, order: text}
      generated: {text: "{{ steps.reply }}"}
  answer: {text: "{{ steps.found }}"}

select:
  one for all: {}
  by gold type: {by: "row.tags[0]"}
