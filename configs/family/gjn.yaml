# DONDO's Gonja model.
# Supply Gonja: dondo prepare YOURS -l gjn -o prepared/gjn
extends: base.yaml
output: runs/gjn
data:
  languages: [gjn]
  train: [./prepared/gjn]
