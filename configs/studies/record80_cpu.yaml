# A scale model of baselines/record80: a sixth of the width and of the vocabulary, and an eighth of each window.
# Give it data.source. Its rival is studies/fineweb_cpu. UNTUNED.
extends: baselines/record80
data: {vocab_size: 8192, val_tokens: 131072, shuffle: true}
model:
  width: 128
  head_dim: 64
  attention_scale: 0.141  # × √(128 / head_dim)
  ngram_rows: 40960
  record: {long_extra: 16, long_val_window: 320, yarn: [16, 48, 80, 96]}
train:
  steps: 370
  seq_len: 256
  val_seq_len: 256
  batch_tokens: 2048
  ramp_by: rows
  document_tokens: [112, 256, 256, 256]
  windows: [16, 48, 80, 96]
  val_every: 0
  target_loss: null
