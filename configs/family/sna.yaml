# DONDO's Shona model.
extends: base.yaml
output: runs/sna
data:
  languages: [sna]
  train: ["google/WaxalNLP:sna_asr", "google/fleurs:sn_zw"]
