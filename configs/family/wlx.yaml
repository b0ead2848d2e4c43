# DONDO's Wali model.
# Supply Wali: dondo prepare YOURS -l wlx -o prepared/wlx
extends: base.yaml
output: runs/wlx
data:
  languages: [wlx]
  train: [./prepared/wlx]
