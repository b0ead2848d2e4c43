# A four-layer cache-aware streaming Swahili model, from about 90 minutes of speech, on two CPU cores.
#   python train.py configs/swahili-streaming-cpu.yaml data.train=PATH
output: runs/swahili-streaming-cpu

data:
  languages: [swh]

model:
  adapter: true
  layers: 4

augment: {tempo: [1, 1], synthetic_noise_share: 0}

batch:
  seconds: 20
gradient_checkpointing: false

stages:
  - name: main
    streaming: true
    learning_rate: 1e-4
    head_learning_rate: 4e-4
    schedule: linear
    epochs: 2
    evaluations: 1
