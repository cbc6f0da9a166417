# The authors' final system, which selects its components by the spoiler's type. RoBERTa-base
# replaces their DeBERTa-large.
extends: trained.yaml
name: spoiling-system
task: {metrics: [semeval_bleu, bertscore]}
select: null
steps:
  type:
    variants: {gold: "{{ row.tags[0] }}", predicted: "{{ steps.classifier }}"}
  answer:
    text: null
    by: steps.type
    cases:
      phrase: {text: "{{ steps.found }}", use: {found: span, question: q1, context: original}}
      passage: {text: "{{ steps.found }}", use: {found: span, question: q0, context: original}}
      multi: {text: "{{ steps.reply }}", use: {prompt: p2, question: q1, context: original}}
