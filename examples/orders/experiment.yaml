# JSON, field by field. The messages are invented, and model-labelled.
name: orders
task:
  type: json
  schema:
    type: object
    properties:
      item: {type: string, description: "in the singular"}
      quantity: {type: integer}
      urgent: {type: boolean}
    required: [item, quantity, urgent]
    additionalProperties: false
datasets:
  orders:
    test: orders.jsonl
    input: message
    gold: order
prompts:
  chat:
    system: "Write the order as JSON that fits this schema: {{ schema }}"
    user: "{{ input }}"
models:
  smollm2: local/HuggingFaceTB/SmolLM2-135M-Instruct
shots: [3]
