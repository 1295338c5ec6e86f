# The CPU track's longer race, to a loss of 4.01 (docs/performance.md). Give it data.source and data.val_source.
extends: cpu_track
model:
  recall: 3
  ngram_rows: 524288
train:
  steps: 630
  target_loss: 4.01
optim:
  hidden:
    muon: {lr: 0.03, momentum: 0.9}
    soap: {lr: 0.005}
  head:
    softmax_muon: {lr: 0.055}
    adamw: {lr: 0.012, beta1: 0.5, beta2: 0.999, eps: 1.0e-10}
