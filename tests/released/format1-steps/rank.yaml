name: rank
task: {type: text}
datasets:
  mine: {test: test.csv, train: train.csv, input: title, gold: label}
steps:
  answer:
    rank: "clickbait\nnews"
    top: 1
    model: local/sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41
