# Continues a trained model on a CPU, with two rounds of self-training.
#   dondo train cpu-self-training model.base=RUN data.train=PATH data.unlabeled=AUDIO
extends: cpu.yaml
output: runs/cpu-self-training

model:
  layers: null  # All of the base model's, since its head was trained on the last.

stages:
  - &round
    name: first
    pseudo_label: true
    learning_rate: 1e-4
    head_learning_rate: 3e-4
    schedule: linear
    auto_length: {epochs: 1, min_steps: 20, max_steps: 2500}
    evaluations: 1
  - {<<: *round, name: second}
