# The common settings of the DONDO family's recipes, for one to eight GPUs.
# The two learning rates are the paper's. It gives no epoch counts or batch size, so those are dondo's, and untuned.
output: runs/family

data:
  max_duration_s: 120  # Unscripted clips are often over a minute long.

model:
  adapter: true  # As in the released checkpoints.

batch:
  seconds: 480

stages:
  - {name: head, head_only: true, learning_rate: 5e-4, steps: 200, evaluations: 1}
  - {name: main, learning_rate: 5e-5, epochs: 20, evaluations: 20, patience: 4}
  - {name: anneal, learning_rate: 5e-6, epochs: 5, evaluations: 10, patience: 3}
