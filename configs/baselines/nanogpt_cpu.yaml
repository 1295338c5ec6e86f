# baselines/nanogpt, scaled to the CPU track. Give it data.source and data.val_source.
extends: nanogpt.yaml
data: {source: stdlib, vocab_size: 8192, val_tokens: 131072}
model: {layers: 2, width: 128}
train: {steps: 5000, seq_len: 128, batch_tokens: 2048, val_every: 0, target_loss: 4.45}
optim:
  hidden.adamw.lr: 0.002
  head.adamw.lr: 0.008
  embedding.adamw.lr: 0.008
  vector.adamw.lr: 0.002
