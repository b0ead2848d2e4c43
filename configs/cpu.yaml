# A model of any language, or of several, on a CPU. The time is proportional to the data: limit it with data.max_hours.
#   dondo train cpu data.train=PATH
output: runs/cpu

model:
  layers: 16
  frozen_layers: 14
  dropout: 0

augment:
  copies: 1  # Each copy is another pass of the frozen layers. Raise it for a corpus of a few minutes.

spec_augment:
  time_share: 0  # The run is too short to overfit, and the head stage can then use cached activations of all layers.

batch:
  seconds: 16
gradient_checkpointing: false

stages:
  - name: head
    head_only: true
    data: {max_hours: 0.15}
    learning_rate: 4e-3
    betas: [0.7, 0.95]
    schedule: linear
    steps: 200
    evaluations: 1
  - name: main
    learning_rate: 1e-4
    head_learning_rate: 3e-4
    schedule: linear
    auto_length: {epochs: 2.5, min_steps: 200, max_steps: 5000}
    evaluations: 2
