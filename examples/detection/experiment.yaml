# "Clickbait Detection via Large Language Models" (arXiv 2306.09597, version 1).
# The prompts and wordings are quoted from its Tables 1 and 2. See docs/detection.md.
name: detection
task:
  type: classify
  labels:
    clickbait: ["Yes, it is a clickbait", "yes"]
    news: ["No, it is not a clickbait", "no"]
  positive: clickbait
  metrics: &metrics [accuracy, precision, recall, f1]

prompts:
  P1: |
    I want you to detect whether the input sentence is clickbait or not.
    {% for example in examples %}
    Input: {{ example.input }}
    Output: {{ example.answer }}
    {% endfor %}
    Input: {{ input }}
    Output:
  P2: |
    {% for example in examples %}
    Sentence:{{ example.input }}
    Question: Detect the above sentence is clickbait or not.
    Answer: {{ example.answer }}
    {% endfor %}
    Sentence:{{ input }}
    Question: Detect the above sentence is clickbait or not.
    Answer:

models:
  chat: openai/gpt-6-luna # --model ID replaces it
  TextCNN: baseline/textcnn
  BiLSTM: baseline/bilstm
  GatedCNN: baseline/gated_cnn
  fastText: baseline/fasttext
  BERT: baseline/bert
  TF-IDF: baseline/tfidf
shots: [0, 5, 10, 20]
seeds: [1, 2, 3]

# The paper's English dataset names appear to be rotated, and published.csv corrects them.
references: published.csv
tables:
  "Table 4: zero-shot (which published English row is which is inferred)":
    {shots: 0, baselines: false}
  "Table 5: English (which published row is which is inferred)":
    {datasets: &english [DLC, CND, SCC], shots: &few [5, 10, 20]}
  "Table 6: Chinese":
    {datasets: &chinese [Sina, Tencent, Wechat, Paper], shots: *few}
  "Table 7: prompts, English (which published row is which is inferred)":
    {datasets: *english, shots: *few, baselines: false}
  "Table 8: prompts, Chinese":
    {datasets: *chinese, shots: *few, baselines: false}

datasets:
  DLC:
    test:
      path: https://raw.githubusercontent.com/zhuyiYZU/PT-CD/17bfc01a16556ea499aef6dd974376fa128d3c8f/datasets/TextClassification/DL-Clickbait/test.csv
      sha256: f7bcf17c70b017a69d37c37cc1d7ff98ee5e9dac41f766eb5c0f49deaa3b50ef
      local: dlc/test.csv
    train:
      path: https://raw.githubusercontent.com/zhuyiYZU/PT-CD/17bfc01a16556ea499aef6dd974376fa128d3c8f/datasets/TextClassification/DL-Clickbait/train.csv
      sha256: 622ea24acf1056fb29fee3c82daaab3e199410d9639cd16daa6a0696c0504e6a
      local: dlc/train.csv
    columns: [label, headline]
    input: headline
    gold: label
    map: &codes {1: clickbait, 0: news}
    train_sizes: [200, 300, 600]
  CND:
    test:
      path: https://raw.githubusercontent.com/matkubita/ClickbaitDetectionThesis/7d73673efef38e64068dc6cfeb7b534f518c7dc3/data/train2.csv
      sha256: c92fb5be7f4edfc5d81415c6b7b0ffa909276c3e61af35de772977ea31c7d355
      local: cnd/train2.csv
    split: 0.3
    input: title
    gold: label
    train_sizes: [300, 600, 1200]
  SCC:
    test:
      clickbait:
        path: https://raw.githubusercontent.com/bhargaviparanjape/clickbait/203d979a81545ae6160ff45ffdac83e74469c97a/dataset/clickbait_data.gz
        sha256: a174ae2a377908ae58a514416c01a19c882de27fa6b1500da3774114e332a546
        local: scc/clickbait_data.gz
      news:
        path: https://raw.githubusercontent.com/bhargaviparanjape/clickbait/203d979a81545ae6160ff45ffdac83e74469c97a/dataset/non_clickbait_data.gz
        sha256: 4baa2a3cf6b28a48b765e4f763b5d5f03535caae1c70a26f680d39b0ca782a05
        local: scc/non_clickbait_data.gz
    split: 0.3
    input: headline
    gold: label
    train_sizes: [500, 1000, 2000]
  Sina: &sina
    test:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/sina/test.csv
      sha256: 9a22be392de3f405cea7935bfb1fd4cc73fab9a233dabae49877da06a2c7c8ea
      local: sina/test.csv
    train:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/sina/train.csv
      local: sina/train.csv
    columns: [label, title, body, source]
    input: title
    gold: label
    map: *codes
    train_sizes: [200, 400, 800]
    task:
      type: classify
      labels:
        clickbait: ["是，这是一个点击诱饵", "是", "yes"]
        news: ["不，这不是一个点击诱饵", "不", "否", "no"]
      positive: clickbait
      metrics: *metrics
    prompts:
      P1: |
        请帮我检测 以下输入是或不是点击诱饵。
        {% for example in examples %}
        输入: {{ example.input }}
        输出: {{ example.answer }}
        {% endfor %}
        输入: {{ input }}
        输出:
      P2: |
        {% for example in examples %}
        句子:{{ example.input }}
        问题: 检测上面的句子是或不是点击诱饵。
        回答: {{ example.answer }}
        {% endfor %}
        句子:{{ input }}
        问题: 检测上面的句子是或不是点击诱饵。
        回答:
  Tencent:
    <<: *sina
    test:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/tencent/test.csv
      sha256: 470756e47f71fc79525726610f178159ec5de1b81b9188521d7b2de59e8185ec
      local: tencent/test.csv
    train:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/tencent/train.csv
      local: tencent/train.csv
    train_sizes: [400, 800, 1600]
  Wechat:
    <<: *sina
    test:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/wechat/test.csv
      local: wechat/test.csv
    train:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/wechat/train.csv
      local: wechat/train.csv
    train_sizes: [400, 800, 1600]
  Paper:
    <<: *sina
    test:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/paper/test.csv
      local: paper/test.csv
    train:
      path: https://raw.githubusercontent.com/zhuyiYZU/SPT-CD/e448246b0180bec6aceadcf19d99b621174682af/datasets/HanCD/paper/train.csv
      local: paper/train.csv
    train_sizes: [800, 1600, 3200]
