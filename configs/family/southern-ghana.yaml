# DONDO's regional model for Southern Ghana.
# Supply Adangme, Ga, Nzema: dondo prepare YOURS -l CODE -o prepared/CODE
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
# WAXAL's _tts sets were recorded for speech synthesis, by few speakers.
extends: base.yaml
output: runs/southern-ghana
data:
  languages: [ada, ewe, fat, fra, gaa, nzi, twi, en]
  train:
    - ./prepared/ada
    - "google/WaxalNLP:ewe_asr"
    - "google/WaxalNLP:fat_tts"
    - "google/fleurs:fr_fr"
    - ./prepared/gaa
    - ./prepared/nzi
    - "google/WaxalNLP:twi_tts"
    - "google/fleurs:en_us"
