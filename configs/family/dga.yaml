# DONDO's Dagaare model.
extends: base.yaml
output: runs/dga
data:
  languages: [dga]
  train: ["google/WaxalNLP:dga_asr"]
