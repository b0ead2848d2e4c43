# DONDO's Mampruli model.
# Supply Mampruli: dondo prepare YOURS -l maw -o prepared/maw
extends: base.yaml
output: runs/maw
data:
  languages: [maw]
  train: [./prepared/maw]
