# nanoGPT's GPT-2 small and its AdamW settings, on FineWeb. Its 600,000 steps are cut to 20,000, or 9.8B tokens.
data:
  source: fineweb10B
  vocab_size: 50257
  val_tokens: 10485760
model:
  layers: 12
  width: 768
  head_dim: 64
  mlp_ratio: 4
  positions: learned
  qk_norm: false
  activation: gelu
  norm: layer
  zero_init: false
  tie_head: true
  shortcut: false
  value_embeddings: 0
  ngrams: 0
  softcap: 0
train:
  steps: 20000
  seq_len: 1024
  batch_tokens: 491520
  val_every: 1000
  target_loss: 3.28
optim:
  hidden:
    use: adamw
    adamw: {lr: 6.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8, weight_decay: 0.1}
  head:
    use: adamw
    adamw: {lr: 6.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8, weight_decay: 0.1}
  embedding:
    use: adamw
    adamw: {lr: 6.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8, weight_decay: 0.1}
  vector:
    adamw: {lr: 6.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8, weight_decay: 0}
  schedule: {warmup: 0.1, cooldown: 0.9, floor: 0.1, shape: cosine}
  clip: 1.0
