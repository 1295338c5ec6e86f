seed: 100
run:
  dir: null
data:
  source: shards
  val_source: null
  vocab_size: 8192
  val_tokens: 131072
  val_offset: 0
  shuffle: true
  text_column: text
  encoding: utf-8
model:
  layers: 2
  width: 128
  head_dim: 64
  attention_ratio: 1.0
  mlp_ratio: 4
  positions: learned
  qk_norm: false
  attention_scale: null
  key_offset: false
  attention_span: 0
  document_mask: false
  activation: gelu
  norm: layer
  bias: false
  zero_init: false
  tie_head: true
  shortcut: false
  skips: false
  value_embeddings: 0
  ngrams: 0
  ngram_rows: 131072
  recall: 0
  topic: false
  unigram_bias: false
  softcap: 0.0
  kernels: auto
  fp8_head: false
train:
  steps: 5000
  seq_len: 128
  batch_tokens: 2048
  micro_tokens: null
  batch_ramp:
  - 1.0
  windows:
  - 0
  candidates:
  - 0
  target_loss: 4.45
  val_every: 500
  save_every: null
  keep_checkpoints: 2
  log_every: null
  compile: auto
  precision: auto
  deterministic: false
  warm_up: true
optim:
  hidden:
    use: adamw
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
      lr: 0.01
      beta1: 0.9
      beta2: 0.95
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
      lr: 0.002
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-08
      weight_decay: 0.1
  head:
    use: adamw
    softmax_muon:
      lr: 0.045
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      mix: 0.5
      probability_beta: 0.9
      damping: 0.0001
      iterations: 6
    adamw:
      lr: 0.008
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-08
      weight_decay: 0.1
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
      lr: 0.008
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-08
      weight_decay: 0.1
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
      lr: 0.002
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-08
      weight_decay: 0.0
  schedule:
    warmup: 0.1
    cooldown: 0.9
    floor: 0.1
    shape: cosine
    momentum_warmup: 0.0
    momentum_start: 0.85
  clip: 1.0
wandb:
  mode: disabled
  project: gpt-speedrun
  entity: null
  group: null
