# One multilingual model, or one model per language? Both arms train for the same epochs on each language.
#   dondo ablate configs/studies/regional.yaml data.train=PATH data.languages=hau,pcm,twi
extends: base.yaml

data:
  balance: 0

stages:
  - {name: head, head_only: true, learning_rate: 5e-4, epochs: 2, evaluations: 1}
  - {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, epochs: 2, evaluations: 2}
  - {name: anneal, learning_rate: 5e-6, head_learning_rate: 2e-5, epochs: 1, evaluations: 1}

study:
  per_language: [monolingual]
  arms:
    monolingual: {}
    regional: {}
