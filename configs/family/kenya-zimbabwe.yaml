# DONDO's regional model for Kenya and Zimbabwe.
# Supply Meru: dondo prepare YOURS -l mer -o prepared/mer
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
# Anv-ke/kikuyu is gated: accept its terms and run `hf auth login`.
extends: base.yaml
output: runs/kenya-zimbabwe
data:
  languages: [kik, mer, sna, en, fra]
  train:
    - Anv-ke/kikuyu
    - ./prepared/mer
    - "google/WaxalNLP:sna_asr"
    - "google/fleurs:sn_zw"
    - "google/fleurs:en_us"
    - "google/fleurs:fr_fr"

# The one region for which DONDO used a third annealing step.
stages:
  - {name: head, head_only: true, learning_rate: 5e-4, steps: 200, evaluations: 1}
  - {name: main, learning_rate: 5e-5, epochs: 20, evaluations: 20, patience: 4}
  - {name: anneal, learning_rate: 5e-6, epochs: 5, evaluations: 10, patience: 3}
  - {name: polish, learning_rate: 5e-7, epochs: 1, evaluations: 2}
