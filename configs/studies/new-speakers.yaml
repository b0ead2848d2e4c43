# Which frame rate and augmentation suit speech unlike the training data? Give dev rows by other speakers.
#   dondo ablate studies/new-speakers data.train=PATH data.dev=OTHER
# For all layers on a GPU, add: model.layers=null model.frozen_layers=0 batch.seconds=120 stages.main.learning_rate=5e-5
extends: ../cpu.yaml
output: runs/studies

study:
  arms:
    default: {}
    adapter: {model.adapter: true, model.adapter_start: mean, stages.head.head_learning_rate: 5e-4, stages.head.output_learning_rate: 4e-3}
    no-tempo: {augment.tempo: [1, 1]}
    no-noise: {augment.synthetic_noise_share: 0}
    speed: {augment.speeds: [0.9, 1, 1.1]}
    time-masks: {spec_augment.time_share: 0.2}
