# DONDO's Konkomba Likoonli model.
# Supply Konkomba Likoonli: dondo prepare YOURS -l lxn -o prepared/lxn
extends: base.yaml
output: runs/lxn
data:
  languages: [lxn]
  train: [./prepared/lxn]
