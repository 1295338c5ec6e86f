# The CPU track's race to a loss of 4.45 (docs/performance.md). Give it data.source and data.val_source.
data:
  vocab_size: 8192
  val_tokens: 131072
model:
  layers: 2
  width: 128
  mlp_ratio: 1
  attention_ratio: 0.5  # one head
  attention_span: 64  # attention is local; recall and the topic reach the whole row
  key_offset: true
  recall: 2
  topic: true
  ngram_rows: 262144
  unigram_bias: true
  softcap: 30
train:
  steps: 160
  seq_len: 1024
  batch_tokens: 8192
  candidates: [512]
  target_loss: 4.45
  val_every: 0
optim:
  hidden:
    muon: {lr: 0.05, momentum: 0.85, iterations: 3}
    soap: {lr: 0.008, beta1: 0.72, beta2: 0.9, refresh: power, orthogonalize: false}
    shampoo: {lr: 0.008, beta1: 0.72, beta2: 0.9}
    adamw: {lr: 0.008, beta1: 0.8}
  head:
    softmax_muon: {lr: 0.08, momentum: 0.75, mix: 0.1, power: 0.5, probability_beta: 0.98, damping: 0.1, iterations: 5}
    adamw: {lr: 0.017, beta1: 0.2, beta2: 0.99, eps: 3.0e-7}
    muon: {lr: 0.07}
    soap: {lr: 0.006, beta1: 0.5}
  embedding:
    use: row_adam
    row_adam: {lr: 0.6, beta2: 0.6}
  ngram:
    row_adam: {lr: 1.0, beta2: 0.6}
  vector:
    adamw: {lr: 0.04}
  schedule: {warmup: 0, cooldown: 0.55}
