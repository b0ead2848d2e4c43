# Fine-tuning a trained four-layer Swahili model with noise augmentation, on two CPU cores.
#   python train.py configs/swahili-noise-cpu.yaml data.train=PATH model.base=RUN augment.noise=DIRECTORY
output: runs/swahili-noise-cpu

data:
  languages: [swh]

batch:
  seconds: 16
gradient_checkpointing: false

stages:
  - {name: main, learning_rate: 1e-4, schedule: linear, steps: 280, evaluations: 1}
