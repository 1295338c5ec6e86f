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
  attention_ratio: 0.5
  mlp_ratio: 1
  positions: rotary
  qk_norm: true
  attention_scale: null
  key_offset: true
  attention_span: 64
  document_mask: false
  activation: relu2
  norm: rms
  bias: false
  zero_init: true
  tie_head: false
  shortcut: true
  skips: false
  value_embeddings: 1
  ngrams: 3
  ngram_rows: 262144
  recall: 2
  topic: true
  unigram_bias: true
  softcap: 30.0
  kernels: auto
  fp8_head: false
  fp8: false
  attention: auto
train:
  steps: 180
  seq_len: 1024
  batch_tokens: 8192
  micro_tokens: null
  batch_ramp:
  - 1.0
  windows:
  - 0
  candidates:
  - 512
  observe: counts
  target_loss: 4.45
  val_every: 0
  save_every: null
  keep_checkpoints: 2
  log_every: null
  compile: auto
  compile_blocks: auto
  graphs: false
  plain: false
  precision: auto
  deterministic: false
  warm_up: true
optim:
  hidden:
    use: muon
    muon:
      lr: 0.0
      momentum: 0.85
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 3
      normuon: false
      normuon_beta: 0.9
    soap:
      lr: 0.008
      beta1: 0.72
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      refresh_every: 10
      refresh: power
      refresh_ramp: false
      stagger: false
      one_sided: false
      max_side: 4096
      factorized: false
      orthogonalize: false
    shampoo:
      lr: 0.008
      beta1: 0.72
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      power: 0.5
      damping: 0.0001
      refresh_every: 10
      refresh_ramp: false
      stagger: false
      max_side: 4096
    adamw:
      lr: 0.008
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
  head:
    use: softmax_muon
    softmax_muon:
      lr: 0.08
      momentum: 0.75
      nesterov: true
      weight_decay: 0.0
      mix: 0.1
      power: 0.5
      probability_beta: 0.98
      damping: 0.1
      iterations: 5
    adamw:
      lr: 0.017
      beta1: 0.2
      beta2: 0.99
      eps: 3.0e-07
      weight_decay: 0.0
    muon:
      lr: 0.07
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 5
      normuon: false
      normuon_beta: 0.9
    soap:
      lr: 0.006
      beta1: 0.5
      beta2: 0.99
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      refresh_every: 10
      refresh: power
      refresh_ramp: false
      stagger: false
      one_sided: true
      max_side: 4096
      factorized: false
      orthogonalize: false
  embedding:
    use: row_adam
    adamw:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
    row_adam:
      lr: 0.6
      beta2: 0.6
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
      lr: 1.0
      beta2: 0.6
      eps: 1.0e-10
  vector:
    use: adamw
    adamw:
      lr: 0.04
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
  schedule:
    warmup: 0.0
    cooldown: 0.55
    floor: 0.1
    shape: linear
    momentum_warmup: 0.0
    momentum_start: 0.85
  clip: 0.0
wandb:
  mode: disabled
  project: gpt-speedrun
  entity: null
  group: null
