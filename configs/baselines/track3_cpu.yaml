# baselines/track3, scaled to the CPU track. Give it data.source and data.val_source.
extends: track3.yaml
data: {source: stdlib, vocab_size: 8192, val_tokens: 131072, shuffle: true}
model: {layers: 2, width: 128, head_dim: 64, score_padding: false}
train: {steps: 2800, seq_len: 128, batch_tokens: 2048, val_every: 0, target_loss: 4.45}
optim:
  head.adamw: {lr: 0.012, beta1: 0.5, beta2: 0.99}
  hidden.muon: {coefficients: polar_express, iterations: 5}
