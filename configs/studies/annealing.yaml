# Does DONDO's stepwise learning rate annealing help? After the same head stage, every arm takes 384 steps.
#   dondo ablate configs/studies/annealing.yaml data.train=PATH
extends: base.yaml

study:
  control: one-step
  arms:
    one-step:  # One stage, at one learning rate.
      stages:
        - &head {name: head, head_only: true, learning_rate: 5e-4, steps: 256, evaluations: 1}
        - &whole {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, steps: 384, evaluations: 3, warmup_share: 0.067}
    two-step: {}
    three-step:
      stages:
        - *head
        - {name: main, learning_rate: 5e-5, head_learning_rate: 2e-4, steps: 256, evaluations: 2}
        - {name: anneal, learning_rate: 5e-6, head_learning_rate: 2e-5, steps: 96, evaluations: 1}
        - {name: polish, learning_rate: 5e-7, head_learning_rate: 2e-6, steps: 32, evaluations: 1}
    constant:  # Restarts from the best checkpoint as two-step does, but keeps the learning rate.
      stages.anneal: {learning_rate: 5e-5, head_learning_rate: 2e-4}
    cosine:
      stages: [*head, {<<: *whole, schedule: cosine}]
