# DONDO's regional model for Northern Ghana.
# Supply each ./prepared corpus below: dondo prepare YOURS -l CODE -o prepared/CODE
# FLEURS' English is American, and DONDO's is African: add or substitute your own.
extends: base.yaml
output: runs/northern-ghana
data:
  languages: [gjn, maw, gur, dag, dga, kus, lxn, wlx, xon, xsm, en]
  train:
    - ./prepared/gjn
    - ./prepared/maw
    - ./prepared/gur
    - "google/WaxalNLP:dag_asr"
    - "google/WaxalNLP:dga_asr"
    - ./prepared/kus
    - ./prepared/lxn
    - ./prepared/wlx
    - ./prepared/xon
    - ./prepared/xsm
    - "google/fleurs:en_us"
