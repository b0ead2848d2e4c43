# DONDO's Kasem model.
# Supply Kasem: dondo prepare YOURS -l xsm -o prepared/xsm
extends: base.yaml
output: runs/xsm
data:
  languages: [xsm]
  train: [./prepared/xsm]
