# DONDO's Meru model.
# Supply Meru: dondo prepare YOURS -l mer -o prepared/mer
extends: base.yaml
output: runs/mer
data:
  languages: [mer]
  train: [./prepared/mer]
