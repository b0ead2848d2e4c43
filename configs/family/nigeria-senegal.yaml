# DONDO's regional model for Nigeria and Senegal.
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
# WAXAL's _tts sets were recorded for speech synthesis, by few speakers.
extends: base.yaml
output: runs/nigeria-senegal
data:
  languages: [hau, pcm, wol, en, fra]
  train:
    - "google/fleurs:ha_ng"
    - "google/WaxalNLP:hau_tts"
    - "google/WaxalNLP:pcm_tts"
    - "google/fleurs:wo_sn"
    - "google/fleurs:en_us"
    - "google/fleurs:fr_fr"
