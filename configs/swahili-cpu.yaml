# A Swahili model from about 90 minutes of speech, on two CPU cores.
#   python train.py configs/swahili-cpu.yaml data.train=PATH
output: runs/swahili-cpu

data:
  languages: [swh]

model:
  adapter: true
  layers: 16
  frozen_layers: 14

augment: {tempo: [1, 1], synthetic_noise_share: 0}

batch:
  seconds: 32
gradient_checkpointing: false

stages:
  - {name: head, head_only: true, learning_rate: 5e-4, epochs: 2, evaluations: 1}
  - {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, epochs: 2, evaluations: 1}
  - {name: anneal, learning_rate: 5e-6, head_learning_rate: 2e-5, epochs: 0.5, evaluations: 1}
  - {name: polish, learning_rate: 5e-7, head_learning_rate: 2e-6, epochs: 0.1, evaluations: 1}
