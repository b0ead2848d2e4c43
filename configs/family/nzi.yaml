# DONDO's Nzema model.
# Supply Nzema: dondo prepare YOURS -l nzi -o prepared/nzi
extends: base.yaml
output: runs/nzi
data:
  languages: [nzi]
  train: [./prepared/nzi]
