# A streaming Kikuyu model.
#   accelerate launch train.py configs/kikuyu.yaml
extends: kenya.yaml
output: runs/kikuyu
data: {train: ./prepared/kik, languages: [kik]}
model: {text_policy: standard}
