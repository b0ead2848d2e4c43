# DONDO's Fante model.
# WAXAL's _tts sets were recorded for speech synthesis, by few speakers.
extends: base.yaml
output: runs/fat
data:
  languages: [fat]
  train: ["google/WaxalNLP:fat_tts"]
