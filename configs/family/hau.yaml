# DONDO's Hausa model.
# WAXAL's _tts sets were recorded for speech synthesis, by few speakers.
extends: base.yaml
output: runs/hau
data:
  languages: [hau]
  train: ["google/fleurs:ha_ng", "google/WaxalNLP:hau_tts"]
