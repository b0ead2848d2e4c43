# Cross-lingual transfer: is a model of a related language a better initialization than the base encoder?
# Both arms train for the same number of steps.
#   dondo ablate configs/studies/bridge.yaml data.train=PATH data.languages=kik study.arms.bridge.model.base=RUN
# RUN is the bridge: a model with at least `model.layers` layers, ideally exactly that many, trained on the other language.
extends: base.yaml

model:
  prefix_frames: 0
language_id:
  weight: 0

study:
  arms:
    base: {}
    bridge:
      model: {base: runs/bridge}
