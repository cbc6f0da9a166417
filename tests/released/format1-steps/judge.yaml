name: judge
task: {type: classify, labels: {clickbait: ["Yes, it is a clickbait"], news: ["No, it is not a clickbait"]}}
datasets:
  mine: {test: test.csv, train: train.csv, input: title, gold: label}
prompts:
  p1: "Input: {{ input }}\nOutput:"
models:
  small: {id: myhost/some-model, params: {max_tokens: 16, temperature: 0}}
steps:
  helpful:
    rubric: Does the response name the kind of headline?
    model: {id: myhost/judge, params: {max_tokens: 64, temperature: 0}}
