# The shared task's first subtask: is the spoiler a phrase, a passage, or several of them?
# Compare the methods with --only dataset=training, and score the best one on validation.
extends: trained.yaml
name: spoiling-types
task:
  type: classify
  labels: {phrase: [phrase], passage: [passage], multi: [multi, list]} # the prompt says "a list"
  metrics: [balanced_accuracy]
  partial: null
datasets:
  validation: {gold: tags, join: null, by: null}
  training:
    test: {path: train.jsonl, local: webis22/train.jsonl.gz}
    split: 0.2
    input: postText.0
    gold: tags
select: null
steps:
  answer: {text: "{{ steps.classifier }}"}
  classifier:
    label: gold
    variants:
      tfidf: {model: baseline/tfidf}
      tfidf-c1: {model: {id: baseline/tfidf, params: {c: 1}}}
      tfidf-c1-post: {model: {id: baseline/tfidf, params: {c: 1}}, classify: "{{ input }}"}
      fasttext: {model: baseline/fasttext}
      minilm: {}
      asked: # the cell's model, flan-t5-large, without training
        model: null
        prompt: |
          Headline: {{ input }}
          What would answer this headline best: a short phrase, a passage, or a list of several things?
          OPTIONS:
          - phrase
          - passage
          - multi
