# The peer in the README's race (docs/performance.md): baselines/track3_cpu, retuned for so short a run.
extends: baselines/track3_cpu
data.val_tokens: 32768
train: {steps: 296, batch_tokens: 1024, target_loss: 3.0}
optim:
  hidden.muon.momentum: 0.85
  head.adamw.lr: 0.02
