extends: cpu_track
data:
  source: stdlib
  val_tokens: null
model:
  ngram_rows: 131072
train:
  steps: 300
  target_loss: 3.0
  val_every: null
