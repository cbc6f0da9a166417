# Extractive components, chosen for each type of spoiler on a sample of the training posts, and
# scored on the validation posts. It is sized for one CPU core.
extends: trained.yaml
name: spoiling-attempt
datasets:
  training: # 320 posts; the classifier of their types is trained on the other 2,880
    test: {path: train.jsonl, local: webis22/train.jsonl.gz}
    split: 0.1
    input: postText.0
    gold: spoiler
    join: true
    by: tags
models: null
prompts: null
steps:
  rewrite: null
  question: "{{ input }}"
  context: "{{ steps.article | truncate(1500, end='', leeway=0) }}"
  found:
    variants: {generated: null}
  answer:
    text: null
    variants:
      found: "{{ steps.found }}"
      listed: # the first five entries of a numbered list, where the article has one
        text: |
          {% for line in row.targetParagraphs if line.split('.')[0].isdigit() %}
          {{ line | truncate(120, end='') if loop.index <= 5 else '' }}
          {% endfor %}
        otherwise: "{{ steps.found }}"
        use: {found: spans}
select:
  one for all: {from: training}
  by gold type: {by: "row.tags[0]", from: training}
  by predicted type: {by: steps.classifier, from: training}
