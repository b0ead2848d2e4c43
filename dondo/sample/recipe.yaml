# The recipe of `dondo demo`: small enough for two CPU cores without bf16.
output: runs/demo

model:
  adapter: true
  layers: 4
  frozen_layers: 2

augment: {tempo: [1, 1], synthetic_noise_share: 0}  # The sample has one synthetic speaking rate, and no noise.

batch:
  seconds: 12
gradient_checkpointing: false

stages:
  - {name: head, head_only: true, learning_rate: 5e-4, epochs: 2, evaluations: 1}
  - {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, epochs: 1.5, evaluations: 2}
  - {name: anneal, learning_rate: 5e-6, head_learning_rate: 2e-5, epochs: 0.3, evaluations: 1}
  - {name: polish, learning_rate: 5e-7, head_learning_rate: 2e-6, epochs: 0.1, evaluations: 1}
