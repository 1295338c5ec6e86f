# The optimizer race (docs/findings.md): baselines/track3 at a size for two cores, under tuned Muon. Give it data.source.
extends: baselines/track3
data: {source: stdlib, vocab_size: 2048, val_tokens: 131072, shuffle: true}
model: {layers: 4, width: 128, head_dim: 64, score_padding: false}
train: {steps: 400, seq_len: 64, batch_tokens: 16384, micro_tokens: 4096, val_every: 0, log_every: 20, target_loss: 3.56}
optim:
  hidden.muon: {lr: 0.05, momentum: 0.88, coefficients: polar_express, iterations: 5, normuon: true}
  hidden.soap: {lr: 0.04, refresh_ramp: true}
  head.adamw: {lr: 0.008, beta1: 0.7, beta2: 0.99, eps: 1.0e-12, weight_decay: 0}
  embedding.adamw: {lr: 0.5, beta2: 0.98, eps: 1.0e-12, weight_decay: 0}
  vector.adamw: {lr: 0.015, beta2: 0.98, eps: 1.0e-12, weight_decay: 0}
  schedule: {warmup: 0.01, cooldown: 0.5, floor: 0.08, momentum_warmup: 0.3, momentum_start: 0.8}
  hidden.schedule.cooldown: 0.7
  average: {blend: 0.6, start: 0.8, span: 0.04}
