# Compares the effect of the prompt with that of few-shot examples.
# The 100 headlines are invented, and model-labelled: a demonstration, not a benchmark.
name: headlines
task:
  type: classify
  labels: # each gold value and its wordings; examples use the first wording
    clickbait: ["Yes, it is a clickbait", "yes", "BuzzFeed"]
    news: ["No, it is not a clickbait", "no", "Reuters"]
  positive: clickbait
datasets:
  headlines:
    test: headlines.csv # with no train file, examples are other test items
    input: headline
    gold: label
prompts:
  # Prompt P1 of "Clickbait Detection via Large Language Models" (arXiv 2306.09597).
  direct: |
    I want you to detect whether the input sentence is clickbait or not.
    {% for example in examples %}
    Input: {{ example.input }}
    Output: {{ example.answer }}
    {% endfor %}
    Input: {{ input }}
    Output:
  which-site: |
    {% for example in examples %}
    Headline: {{ example.input }}
    Which site published this headline, BuzzFeed or Reuters? {{ "BuzzFeed" if example.gold == "clickbait" else "Reuters" }}

    {% endfor %}
    Headline: {{ input }}
    Which site published this headline, BuzzFeed or Reuters?
models:
  flan-t5-base:
    id: local/google/flan-t5-base
shots: [0, 4]
seeds: [1, 2]
