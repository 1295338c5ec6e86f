seed: 200
run:
  dir: null
data:
  source: stdlib
  val_source: null
  vocab_size: 8192
  val_tokens: 32768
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
  positions: rotary
  qk_norm: true
  attention_scale: 0.12
  key_offset: false
  attention_span: 0
  document_mask: false
  activation: relu2
  norm: rms_gain
  bias: true
  zero_init: true
  uniform_init: false
  mlp_taper: 0.0
  gain_split: 0.0
  tie_head: false
  shortcut: false
  skips: false
  value_embeddings: 0
  ngrams: 0
  ngram_rows: 131072
  recall: 0
  topic: false
  unigram_bias: false
  softcap: 15.0
  score_padding: false
  kernels: auto
  fp8_head: false
  fp8: false
  attention: auto
train:
  steps: 296
  seq_len: 128
  batch_tokens: 1024
  micro_tokens: null
  batch_ramp:
  - 1.0
  windows:
  - 0
  candidates:
  - 0
  observe: counts
  target_loss: 3.0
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
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
    muon:
      lr: 0.025
      momentum: 0.85
      nesterov: true
      weight_decay: 0.05
      cautious: false
      coefficients: polar_express
      iterations: 5
      prescale: frobenius
      normuon: false
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
    soap:
      lr: 0.01
      beta1: 0.9
      beta2: 0.95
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
    soap_muon:
      lr: 0.02
      momentum: 0.95
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 5
      prescale: frobenius
      normuon: false
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-14
      refresh_every: 1
      refresh_long_every: null
      refresh: power
      refresh_ramp: false
      one_sided: false
      max_side: 4096
      exact: false
      gate: false
      gate_fade: 0.5
      gate_free: 0.6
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
      refresh_ramp: false
      stagger: false
      max_side: 4096
    adamw:
      lr: 0.006
      beta1: 0.9
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
      bias_correction: true
  head:
    use: adamw
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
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
      lr: 0.02
      beta1: 0.5
      beta2: 0.99
      eps: 1.9e-16
      weight_decay: 0.001
      bias_correction: true
    muon:
      lr: 0.045
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 5
      prescale: frobenius
      normuon: false
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
    soap:
      lr: 0.008
      beta1: 0.8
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
    use: adamw
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
    adamw:
      lr: 0.7
      beta1: 0.8
      beta2: 0.95
      eps: 1.9e-16
      weight_decay: 0.001
      bias_correction: true
    row_adam:
      lr: 0.8
      beta2: 0.8
      eps: 1.0e-10
  ngram:
    use: row_adam
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
    adamw:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
      bias_correction: true
    row_adam:
      lr: 0.6
      beta2: 0.8
      eps: 1.0e-10
  vector:
    use: adamw
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
    adamw:
      lr: 0.015
      beta1: 0.8
      beta2: 0.95
      eps: 1.9e-16
      weight_decay: 0.001
      bias_correction: true
  schedule:
    warmup: 0.0
    cooldown: 0.7
    floor: 0.0
    shape: linear
    power: 1.0
    horizon: 1.0
    momentum_warmup: 0.0
    momentum_start: 0.85
  lookahead:
    scale: 0.0
    beta: 0.99
    start: 0.1
    end: 0.7
    skip: []
  average:
    blend: 0.0
    start: 0.9
    span: 0.05
    skip: []
  groups: []
  clip: 0.0
wandb:
  mode: auto
  project: gpt-speedrun
  entity: null
  group: r1
