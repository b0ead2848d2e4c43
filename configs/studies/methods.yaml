# LoRA and LAU's semantic loss, each compared with full fine-tuning. LAU needs `pip install sentence-transformers`.
#   dondo ablate configs/studies/methods.yaml data.train=PATH
extends: base.yaml

study:
  arms:
    plain: {}
    lora:  # LoRA updates are initialized to zero, and need a higher learning rate than full fine-tuning.
      lora.rank: 32
      stages.main.learning_rate: 5e-4
      stages.anneal.learning_rate: 5e-5
    lau: {semantic.weight: 1}
