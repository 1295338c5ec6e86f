# The tuned Muon baseline of modded-nanogpt's optimizer track (entry 36). docs/baselines.md lists where this differs.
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
  positions: rotary
  qk_norm: true
  attention_scale: 0.12
  activation: relu2
  norm: rms_gain
  bias: true
  zero_init: true
  shortcut: false
  value_embeddings: 0
  ngrams: 0
  softcap: 15
  score_padding: true
train:
  steps: 3250
  seq_len: 1024
  batch_tokens: 524288
  val_every: 125
  target_loss: 3.28
optim:
  hidden:
    use: muon
    muon:
      lr: 0.025
      momentum: 0.95
      nesterov: true
      weight_decay: 0.05
      cautious: false
      coefficients: track3
      iterations: 12
      normuon: false
  # The original sums its loss over the batch, with an epsilon of 1e-10. Ours is a mean, so that is 1e-10 / 524288.
  head:
    use: adamw
    adamw: {lr: 0.004, beta1: 0.8, beta2: 0.95, eps: 1.9e-16, weight_decay: 0.001}
  embedding:
    use: adamw
    adamw: {lr: 0.7, beta1: 0.8, beta2: 0.95, eps: 1.9e-16, weight_decay: 0.001}
  vector:
    adamw: {lr: 0.015, beta1: 0.8, beta2: 0.95, eps: 1.9e-16, weight_decay: 0.001}
  schedule: {warmup: 0, cooldown: 0.7, floor: 0, shape: linear, momentum_warmup: 0}
