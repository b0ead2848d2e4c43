# DONDO's French model.
# FLEURS' French is not African French: add or substitute your own.
extends: base.yaml
output: runs/fra
data:
  languages: [fra]
  train: ["google/fleurs:fr_fr"]
