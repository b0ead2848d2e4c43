# DONDO's Wolof model.
extends: base.yaml
output: runs/wol
data:
  languages: [wol]
  train: ["google/fleurs:wo_sn"]
