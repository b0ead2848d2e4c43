# A streaming model for Swahili and Dholuo from FLEURS, which needs no gated access. For a GPU.
#   accelerate launch train.py configs/fleurs.yaml
output: runs/fleurs

data:
  train: ["google/fleurs:sw_ke", "google/fleurs:luo_ke"]
  languages: [swh, luo]

stages:
  - {name: head, streaming: true, head_only: true, learning_rate: 5e-4, epochs: 0.5, evaluations: 1}
  - {name: main, learning_rate: 5e-5, epochs: 15, evaluations: 15, patience: 3}
  - {name: anneal, learning_rate: 5e-6, epochs: 3, evaluations: 6, patience: 3}
  - {name: polish, learning_rate: 5e-7, epochs: 1, evaluations: 2}
