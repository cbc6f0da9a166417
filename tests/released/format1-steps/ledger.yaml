name: ledger
task: {type: classify, labels: {clickbait: ["Yes, it is a clickbait"], news: ["No, it is not a clickbait"]}}
datasets:
  mine: {test: test.csv, train: train.csv, input: title, gold: label}
prompts:
  p1: "Input: {{ input }}\nOutput:"
models:
  small:
    id: myhost/priced-model
    params: {max_tokens: 16, temperature: 0}
    price: {input: 1000, output: 4000}
