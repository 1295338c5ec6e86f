# One GPU, one pass over 23M tokens of your data.source. UNTUNED: it has not yet run on a GPU.
# The target is the mean loss of baselines/track3 on the same text, which `speedrun check-gpu` measures.
data:
  vocab_size: 50257
  val_tokens: 1048576
model:
  layers: 6
  width: 512
  head_dim: 128
  mlp_ratio: 4
  shortcut: true
  value_embeddings: 2
  ngrams: 3
  ngram_rows: 524288
  key_offset: true
  recall: 3
  topic: true
  unigram_bias: true
train:
  steps: 704
  seq_len: 1024
  batch_tokens: 32768
  candidates: [8192, 8192, 16384, 16384, 0]
  val_every: 0
optim:
  hidden:
    use: muon
    muon: {lr: 0.02}
  head:
    use: softmax_muon
    softmax_muon: {power: 0.5, mix: 0.1, probability_beta: 0.98}
  embedding:
    use: row_adam
    row_adam: {lr: 0.5}
  ngram:
    use: row_adam
    row_adam: {lr: 0.4}
  schedule: {warmup: 0.01, cooldown: 0.7, floor: 0.1}
