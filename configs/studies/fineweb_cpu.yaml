# fineweb, cut as studies/record80_cpu is, on the length that reaches its loss.
extends: fineweb
data: {vocab_size: 8192, val_tokens: 131072, shuffle: true}
model:
  width: 64
  head_dim: 32
  attention_scale: 0.12
  ngram_rows: 262144
  ngram_sharded: false
  ngram_bf16: false
  pointer: 64
  pointer_window: 256
  record: {long_extra: 16, long_val_window: 320, yarn: [16, 48, 80, 96], narrow_scale: 0.184}
train:
  steps: 124
  seq_len: 256
  val_seq_len: 256
  batch_tokens: 2048
  lr_ramp: [2, 3.04, 3.46, 3.46, 3.46, 2]
  micro_tokens: 2048
  compile_blocks: true
  document_tokens: [112, 256, 384, 384, 384, 384]
  windows: [16, 48, 80, 80, 80, 96]
  candidates: [1664, 1664, 2304, 4096, 0, 0]
  val_every: 0
  target_loss: null
optim:
  head.cautious_adam.lr: 0.024
  embedding.cautious_adam.lr: 0.024
