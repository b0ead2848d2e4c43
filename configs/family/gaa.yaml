# DONDO's Ga model.
# Supply Ga: dondo prepare YOURS -l gaa -o prepared/gaa
extends: base.yaml
output: runs/gaa
data:
  languages: [gaa]
  train: [./prepared/gaa]
