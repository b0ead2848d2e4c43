# A streaming Dholuo model.
#   accelerate launch train.py configs/dholuo.yaml
extends: kenya.yaml
output: runs/dholuo
data: {train: ./prepared/luo, languages: [luo]}
model: {text_policy: standard}
