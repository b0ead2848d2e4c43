# DONDO's Temne model.
# Supply Temne: dondo prepare YOURS -l tem -o prepared/tem
extends: base.yaml
output: runs/tem
data:
  languages: [tem]
  train: [./prepared/tem]
