# DONDO's regional model for Sierra Leone.
# Supply Krio, Mende, Temne: dondo prepare YOURS -l CODE -o prepared/CODE
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
extends: base.yaml
output: runs/sierra-leone
data:
  languages: [kri, men, tem, en]
  train: [./prepared/kri, ./prepared/men, ./prepared/tem, "google/fleurs:en_us"]
