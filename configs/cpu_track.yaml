data:
  vocab_size: 8192
  val_tokens: 131072
model:
  ngram_rows: 524288
train:
  steps: 560
  candidates: [1024]
  target_loss: 4.45
  val_every: 0
optim:
  embedding:
    use: row_adam
