# DONDO's Kusaal model.
# Supply Kusaal: dondo prepare YOURS -l kus -o prepared/kus
extends: base.yaml
output: runs/kus
data:
  languages: [kus]
  train: [./prepared/kus]
