# Chunk training of 16 layers, with and without joined rows. Compare the arms with `dondo eval --chunk-ms`, on long rows too.
#   dondo ablate studies/streaming data.train=PATH
# For all layers on a GPU, add the overrides in new-speakers.yaml.
extends: ../cpu.yaml
output: runs/studies

model:
  frozen_layers: 12

batch:
  seconds: 30

study:
  arms:
    single: {stages.main.streaming: true, streaming.joined_share: 0}
    joined: {stages.main.streaming: true}
