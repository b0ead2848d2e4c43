# Does a teacher improve a five-layer student? All arms take the same steps.
#   dondo ablate studies/distillation data.train=PATH data.unlabeled=AUDIO model.teacher=RUN
extends: ../cpu.yaml
output: runs/studies

model:
  layers: 5
  frozen_layers: 0

stages:
  - {name: head, head_only: true, learning_rate: 4e-3, schedule: linear, steps: 50, evaluations: 1}
  - {name: main, learning_rate: 1e-4, head_learning_rate: 3e-4, schedule: linear, steps: 600, evaluations: 2}

study:
  arms:
    alone: {model.teacher: null, data.unlabeled: []}
    pseudo-labels: {model.teacher_weight: 0}
    distilled: {}
