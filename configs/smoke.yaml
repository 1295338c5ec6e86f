# A few seconds on bytes, with no compiler and no network: does everything still work?
data:
  vocab_size: 257
  val_tokens: 8192
model:
  width: 64
  head_dim: 32
  ngram_rows: 4096
train:
  steps: 80
  seq_len: 64
  batch_tokens: 1536
  val_every: 20
  target_loss: 2.4
  compile: false
  precision: fp32
