# DONDO's Nigerian Pidgin model.
# WAXAL's _tts sets were recorded for speech synthesis, by few speakers.
extends: base.yaml
output: runs/pcm
data:
  languages: [pcm]
  train: ["google/WaxalNLP:pcm_tts"]
