name: identical-steps
task: {type: classify, labels: {clickbait: ["Yes, it is a clickbait"], news: ["No, it is not a clickbait"]}}
datasets:
  mine: {test: test.csv, train: train.csv, input: title, gold: label}
models:
  small: {id: myhost/some-model, params: {max_tokens: 16, temperature: 1}}
steps:
  first: {prompt: "Input: {{ input }}"}
  second: {prompt: "Input: {{ input }}"}
  answer: "{{ steps.first if steps.first == steps.second else 'No, it is not a clickbait' }}"
seeds: [1, 2]
