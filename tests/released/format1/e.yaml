name: study
task:
  type: classify
  labels:
    clickbait:
    - Yes, it is a clickbait
    - 'yes'
    news:
    - No, it is not a clickbait
    - 'no'
  positive: clickbait
datasets:
  mine:
    test: test.csv
    train: train.csv
    input: title
    gold: label
prompts:
  p1: 'I want you to detect whether the input sentence is clickbait or not.

    {% for example in examples %}

    Input: {{ example.input }}

    Output: {{ example.answer }}

    {% endfor %}

    Input: {{ input }}

    Output:

    '
models:
  small:
    id: myhost/some-model
    params:
      max_tokens: 16
      temperature: 0
shots:
- 0
- 2
