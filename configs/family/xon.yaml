# DONDO's Konkomba Likpakpaanl model.
# Supply Konkomba Likpakpaanl: dondo prepare YOURS -l xon -o prepared/xon
extends: base.yaml
output: runs/xon
data:
  languages: [xon]
  train: [./prepared/xon]
