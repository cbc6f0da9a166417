# Variants in which a chat model might beat the baselines: similar examples, a fitted threshold,
# and the article's body. The threshold needs a model that returns label probabilities.
extends: experiment.yaml
name: detection-variants
models:
  chat:
    id: openai/gpt-6-luna # --model ID replaces it; Claude returns no label probabilities
    # With reasoning on, logprobs and temperature are rejected, and thinking counts towards max_tokens.
    params: {reasoning_effort: none, logprobs: true, top_logprobs: 10, temperature: 0, max_tokens: 16}
shots: [0, 10]
examples: [random, similar]
threshold: [none, fitted]
tables: null
datasets:
  Sina: &with-body
    prompts:
      P1-body: |
        请帮我检测 以下输入是或不是点击诱饵。
        {% for example in examples %}
        输入: {{ example.input }}
        正文: {{ example.row.body[:200] }}
        输出: {{ example.answer }}
        {% endfor %}
        输入: {{ input }}
        正文: {{ row.body[:200] }}
        输出:
  Tencent: *with-body
  Wechat: *with-body
  Paper: *with-body
