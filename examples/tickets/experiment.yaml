# Tags support tickets, with and without the labels' descriptions.
# The 24 tickets are invented, and model-labelled: a demonstration, not a benchmark.
name: tickets
task:
  type: multilabel
  labels: [billing, bug, feature_request, account, shipping]
  descriptions:
    billing: charges, refunds, receipts and ways to pay
    bug: the product does not work as it should
    feature_request: asks for something that the product lacks
    account: signing in, the profile and its security
    shipping: the delivery of an order
datasets:
  tickets:
    test: tickets.csv
    input: text
    gold: tags
    separator: ";"
    empty_gold: keep # no label is right for a ticket without tags
prompts:
  names: |
    Which of these tags apply to the ticket: {{ labels | join(", ") }}?
    Reply with the tags alone, separated by commas, or with "none".

    Ticket: {{ input }}
    Tags:
  described: |
    Which of these tags apply to the ticket?
    {% for label in labels %}
    - {{ label }}: {{ descriptions[label] }}
    {% endfor %}
    Reply with the tags alone, separated by commas, or with "none".

    Ticket: {{ input }}
    Tags:
models:
  flan-t5-base: local/google/flan-t5-base
