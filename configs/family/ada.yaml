# DONDO's Adangme model.
# Supply Adangme: dondo prepare YOURS -l ada -o prepared/ada
extends: base.yaml
output: runs/ada
data:
  languages: [ada]
  train: [./prepared/ada]
