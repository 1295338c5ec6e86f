# The default: cpu_track's model on the sources of Python's own standard library, which needs no dataset.
extends: cpu_track
data:
  source: stdlib
  val_tokens: null  # up to 131,072, so that a small data.source of your own works too
model:
  ngram_rows: 65536
train:
  steps: 150
  target_loss: 2.0
  val_every: 25
