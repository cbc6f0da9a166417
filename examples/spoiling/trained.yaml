# Adds the training posts, and a classifier of the spoiler's type that is trained on them.
# types.yaml chose its method. That file, attempt.yaml and system.yaml extend this one.
extends: experiment.yaml
name: spoiling-trained
datasets:
  validation:
    train: {path: train.jsonl, local: webis22/train.jsonl.gz}
steps:
  classifier:
    classify: | # the post, and the form of the article
      {{ input }} |
      {% for line in row.targetParagraphs if line.split('.')[0].isdigit() %}
      {{ 'list' if loop.index == 3 else '' -}}
      {% endfor %}
      {{ ' long' if row.targetParagraphs | length > 15 else ' short' }}
    label: row.tags[0]
    model:
      id: baseline/bert
      params: {checkpoint: sentence-transformers/all-MiniLM-L6-v2, learning_rate: 0.0001}
