# A streaming Kalenjin model.
#   accelerate launch train.py configs/kalenjin.yaml
extends: kenya.yaml
output: runs/kalenjin
data: {train: ./prepared/kln, languages: [kln]}
model: {text_policy: kenyan-strict}
