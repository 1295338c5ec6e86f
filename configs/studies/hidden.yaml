# Where the hidden matrices' optimizer shows (docs/findings.md): bytes, and no tables or lookups to do the learning.
data:
  vocab_size: 257
  val_tokens: 131072
model:
  layers: 3
  width: 96
  head_dim: 48
  mlp_ratio: 4
  value_embeddings: 0
  ngrams: 0
  unigram_bias: true
train:
  steps: 480
  seq_len: 64
  batch_tokens: 4096
  target_loss: 1.6
  val_every: 0
  log_every: 20
optim:
  hidden.soap: {lr: 0.01, beta2: 0.95, refresh: power, orthogonalize: false}  # the paper's
  head.use: adamw
  schedule: {warmup: 0.1, cooldown: 0.7, floor: 0.05}
