# The GPU track's baseline: one pass over 23M tokens of your data.source, with an eighth of the batch.
extends: baselines/track3
data:
  val_tokens: 1048576
  shuffle: true
train:
  steps: 354
  batch_tokens: 65536
  val_every: 0
  target_loss: null
optim:
  hidden:
    muon: {lr: 0.0125}
  head:
    adamw: {lr: 0.002}
  embedding:
    adamw: {lr: 0.35}
  vector:
    adamw: {lr: 0.0075}
