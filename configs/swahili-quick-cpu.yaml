# A first Swahili model in minutes on two CPU cores, on a small subset of the data and then a larger one.
#   python train.py configs/swahili-quick-cpu.yaml data.train=PATH
output: runs/swahili-quick-cpu

data:
  languages: [swh]
  max_hours: 0.25

model:
  adapter: true
  layers: 12
  frozen_layers: 8
  adapter_start: mean
  dropout: 0

spec_augment:
  time_share: 0  # No SpecAugment time masking: the run is too short to overfit.

augment: {tempo: [1, 1], synthetic_noise_share: 0}

batch:
  seconds: 16
gradient_checkpointing: false

stages:
  - name: head
    head_only: true
    data: {max_hours: 0.13}
    learning_rate: 5e-4
    output_learning_rate: 4e-3
    betas: [0.7, 0.95]
    schedule: linear
    steps: 90
    evaluations: 1
  - {name: main, learning_rate: 1e-4, head_learning_rate: 3e-4, schedule: linear, steps: 120, evaluations: 2}
