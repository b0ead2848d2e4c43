# Does untranscribed audio help? After the same two stages, both arms take 400 more steps under the same time masks.
#   dondo ablate studies/self-training data.train=PATH data.dev=OTHER study.arms.self-training.data.unlabeled=AUDIO
# For all layers on a GPU, add the overrides in new-speakers.yaml.
extends: ../cpu.yaml
output: runs/studies

spec_augment:
  time_share: 0.2

study:
  arms:
    control:
      stages.first: &round {learning_rate: 1e-4, head_learning_rate: 3e-4, schedule: linear, steps: 200, evaluations: 1}
      stages.second: *round
    self-training:
      data: {unlabeled: unlabeled}
      stages.first: {<<: *round, pseudo_label: true}
      stages.second: {<<: *round, pseudo_label: true}
