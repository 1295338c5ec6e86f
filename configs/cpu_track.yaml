data:
  vocab_size: 8192
  val_tokens: 131072
model:
  attention_ratio: 0.5
  attention_span: 64
  key_offset: true
  mlp_ratio: 1
  ngram_rows: 262144
  recall: 2
  topic: true
train:
  steps: 320
  seq_len: 1024
  candidates: [512]
  target_loss: 4.45
  val_every: 0
optim:
  hidden:
    muon: {lr: 0.03, momentum: 0.9}
  head:
    softmax_muon: {lr: 0.06, mix: 0.7}
  embedding:
    use: row_adam
