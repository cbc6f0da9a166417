# The paper's choice of examples, among the items that the model gets wrong, beside two others.
extends: experiment.yaml
name: detection-errors
shots: [0, 10]
examples: [random, similar, errors]
tables: null
