# The best of a sweep: "optim.hidden.soap.lr=0.012"
seed: 0
run:
  dir: null
data:
  source: shards257
  val_source: null
  vocab_size: 257
  val_tokens: 131072
  val_offset: 1000000
  shuffle: true
  text_column: text
  encoding: utf-8
model:
  layers: 3
  width: 96
  head_dim: 48
  attention_ratio: 1.0
  mlp_ratio: 4
  positions: rotary
  qk_norm: true
  attention_scale: null
  key_offset: false
  attention_span: 0
  document_mask: false
  activation: relu2
  norm: rms
  bias: false
  zero_init: true
  tie_head: false
  shortcut: true
  skips: false
  value_embeddings: 0
  ngrams: 0
  ngram_rows: 131072
  recall: 0
  topic: false
  unigram_bias: true
  softcap: 15.0
  kernels: auto
  fp8_head: false
train:
  steps: 1300
  seq_len: 64
  batch_tokens: 1024
  micro_tokens: null
  batch_ramp:
  - 1.0
  windows:
  - 0
  candidates:
  - 0
  observe: counts
  target_loss: 1.6
  val_every: 0
  save_every: null
  keep_checkpoints: 2
  log_every: 20
  compile: auto
  precision: auto
  deterministic: false
  warm_up: true
optim:
  hidden:
    use: soap
    muon:
      lr: 0.02
      momentum: 0.95
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 5
      normuon: false
      normuon_beta: 0.9
    soap:
      lr: 0.012
      beta1: 0.72
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.05
      refresh_every: 10
      refresh: power
      stagger: false
      one_sided: false
      max_side: 4096
      factorized: false
      orthogonalize: false
    shampoo:
      lr: 0.01
      beta1: 0.9
      beta2: 0.95
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      power: 0.5
      damping: 0.0001
      refresh_every: 10
      stagger: false
      max_side: 4096
    adamw:
      lr: 0.006
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
  head:
    use: adamw
    softmax_muon:
      lr: 0.045
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      mix: 0.5
      power: 1.0
      probability_beta: 0.9
      damping: 0.0001
      iterations: 6
    adamw:
      lr: 0.01
      beta1: 0.5
      beta2: 0.999
      eps: 1.0e-10
      weight_decay: 0.0
    muon:
      lr: 0.045
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 5
      normuon: false
      normuon_beta: 0.9
    soap:
      lr: 0.008
      beta1: 0.8
      beta2: 0.99
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      refresh_every: 10
      refresh: power
      stagger: false
      one_sided: true
      max_side: 4096
      factorized: false
      orthogonalize: false
  embedding:
    use: adamw
    adamw:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
    row_adam:
      lr: 0.8
      beta2: 0.8
      eps: 1.0e-10
  ngram:
    use: row_adam
    adamw:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
    row_adam:
      lr: 0.6
      beta2: 0.8
      eps: 1.0e-10
  vector:
    use: adamw
    adamw:
      lr: 0.015
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
  schedule:
    warmup: 0.1
    cooldown: 0.7
    floor: 0.05
    shape: linear
    momentum_warmup: 0.0
    momentum_start: 0.85
  clip: 0.0
wandb:
  mode: disabled
  project: gpt-speedrun
  entity: null
  group: null
