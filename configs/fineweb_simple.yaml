# FineWeb to 3.28 with the plain GPT, after record 21 of modded-nanogpt. UNVERIFIED: it has not yet run on a GPU.
# The record takes 696M tokens. This takes 983M, to leave room for the differences that docs/gpu.md lists.
data:
  source: fineweb10B
  vocab_size: 50257
  val_tokens: 10485760
  shuffle: false
model:
  layers: 12
  width: 768
  head_dim: 128
  mlp_ratio: 4
  attention_scale: 0.12
  document_mask: true
  shortcut: true
  skips: true
  value_embeddings: 3
  ngrams: 0
  softcap: 15
  fp8_head: true
train:
  steps: 3000
  seq_len: 16384
  batch_tokens: 393216
  batch_ramp: [0.3333, 0.6667, 1, 1, 1, 1]  # 8, 16 and 24 rows
  windows: [256, 512, 896, 1152, 1536, 1792]
  val_every: 125
  target_loss: 3.28
optim:
  hidden:
    use: muon
    muon: {lr: 0.05, momentum: 0.95, weight_decay: 0, coefficients: original, iterations: 5, normuon: false}
  # The record sums each rank's 49,152 losses, with an epsilon of 1e-10. Ours is a mean, so that is 1e-10 / 49152.
  head:
    use: softmax_muon  # optim.head.use=adamw is the record's own, with the settings below
    softmax_muon: {power: 0.5, mix: 0.1, probability_beta: 0.98}
    adamw: {lr: 0.008, beta1: 0.8, beta2: 0.95, eps: 2.0e-15}
  embedding:
    use: adamw
    adamw: {lr: 0.6, beta1: 0.8, beta2: 0.95, eps: 2.0e-15}
  vector:
    adamw: {lr: 0.04, beta1: 0.8, beta2: 0.95, eps: 2.0e-15}
  schedule: {warmup: 0, cooldown: 0.4, floor: 0.1, shape: linear, momentum_warmup: 0.1, momentum_start: 0.85}
