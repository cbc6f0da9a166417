name: baseline
task: {type: classify, labels: {clickbait: ["Yes, it is a clickbait"], news: ["No, it is not a clickbait"]}}
datasets:
  mine: {test: test.csv, train: train.csv, input: title, gold: label}
models:
  tfidf: {id: baseline/tfidf, train_sizes: [8]}
  fasttext: baseline/fasttext
  textcnn: baseline/textcnn
  bilstm: baseline/bilstm
  gated_cnn: baseline/gated_cnn
