# DONDO's English model.
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
extends: base.yaml
output: runs/en
data:
  languages: [en]
  train: ["google/fleurs:en_us"]
