# DONDO's Mende model.
# Supply Mende: dondo prepare YOURS -l men -o prepared/men
extends: base.yaml
output: runs/men
data:
  languages: [men]
  train: [./prepared/men]
