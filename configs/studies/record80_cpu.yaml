# A scale model of baselines/record80: a twelfth of the width, a sixth of the vocabulary, and an eighth of the steps.
# Give it data.source. Its rival is studies/fineweb_cpu.
extends: baselines/record80
data: {vocab_size: 8192, val_tokens: 131072, shuffle: true}
model:
  width: 64
  head_dim: 32
  attention_scale: 0.141
  ngram_rows: 40960
  record: {long_extra: 16, long_val_window: 320, yarn: [16, 48, 80, 96]}
train:
  steps: 185
  seq_len: 256
  val_seq_len: 256
  batch_tokens: 2048
  ramp_by: rows
  lr_ramp: [2, 3.04, 3.46, 3.46]  # twice the record's
  micro_tokens: 2048  # one shape to compile
  compile_blocks: true
  document_tokens: [112, 256, 256, 256]
  windows: [16, 48, 80, 96]
  val_every: 0
  target_loss: null
optim:
  head.cautious_adam.lr: 0.024
  embedding.cautious_adam.lr: 0.024
