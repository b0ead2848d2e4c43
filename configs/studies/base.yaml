# The common settings of the studies, sized for two CPU cores.
# To run a study with all layers on all of your data, add:
#   model.layers=null model.frozen_layers=0 data.max_hours=null batch.seconds=120 gradient_checkpointing=null study.step_scale=10
output: runs/studies

data:
  max_hours: 0.2

model:
  layers: 8
  frozen_layers: 7

batch:
  seconds: 16
gradient_checkpointing: false

stages:
  - {name: head, head_only: true, learning_rate: 5e-4, steps: 256, evaluations: 1}
  - {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, steps: 256, evaluations: 2}
  - {name: anneal, learning_rate: 5e-6, head_learning_rate: 2e-5, steps: 128, evaluations: 1}
