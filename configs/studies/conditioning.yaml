# Does a multilingual model gain from a language prefix, or from self-conditioning on its language ID?
#   dondo ablate configs/studies/conditioning.yaml data.train=PATH
extends: base.yaml

study:
  arms:
    none: {model.prefix_frames: 0, language_id.weight: 0}
    prefix: {}
    self-conditioned: {model.prefix_frames: 0, language_id.self_conditioning: true}
