name: json
task:
  type: json
  schema:
    type: object
    properties: {kind: {type: string, minLength: 1}}
    required: [kind]
    additionalProperties: false
datasets:
  mine: {test: objects.jsonl, input: title, gold: label}
prompts:
  p1: "Describe: {{ input }}"
models:
  small: {id: myhost/some-model, params: {max_tokens: 16, temperature: 0}}
