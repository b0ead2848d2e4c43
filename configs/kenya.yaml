# One streaming model for Kikuyu, Dholuo and Kalenjin: African Next Voices, from a Swahili bridge. For a GPU.
# The `dondo prepare` commands that create prepared/ are in docs/kenyan-languages.md.
#   accelerate launch train.py configs/kenya.yaml
output: runs/kenya

data:
  train: [./prepared/kik, ./prepared/luo, ./prepared/kln]
  languages: [kik, luo, kln]
  max_duration_s: 120  # Unscripted clips have medians of 41 to 70 s.

model:
  text_policy: kenyan-strict  # The same as `standard`, except for Kalenjin.

batch:
  seconds: 240
  accumulation: 2

stages:
  - name: head
    streaming: true
    head_only: true
    learning_rate: 5e-4
    epochs: 1
    evaluations: 1
    data: &swahili {train: ./prepared/swh, dev: [], test: [], languages: [swh]}
  - {name: bridge, learning_rate: 5e-5, epochs: 10, evaluations: 5, patience: 2, data: *swahili}
  - {name: main, learning_rate: 5e-5, epochs: 5, evaluations: 10, patience: 3}
  - {name: anneal, learning_rate: 5e-6, epochs: 2, evaluations: 6, patience: 3}
  - {name: polish, learning_rate: 5e-7, epochs: 1, evaluations: 2}
