# LoRA fine-tuning of a released checkpoint on your own recordings, on one 16 GB GPU.
#   accelerate launch train.py configs/t4.yaml data.train=PATH model.base=KhayaAI/w2v-bert-kik_mer_sna_en_fra
output: runs/t4

lora:
  rank: 32
  targets: [attention, feed_forward]

augment:
  speeds: [0.9, 1, 1.1]

save_every_minutes: 10  # Free notebook sessions can be preempted without warning.

stages:
  - {name: head, head_only: true, learning_rate: 2e-4, epochs: 0.25, evaluations: 1}
  - {name: main, learning_rate: 3e-4, head_learning_rate: 1e-4, epochs: 10, evaluations: 10, patience: 3}
  - {name: anneal, learning_rate: 3e-5, head_learning_rate: 1e-5, epochs: 3, evaluations: 6, patience: 3}
