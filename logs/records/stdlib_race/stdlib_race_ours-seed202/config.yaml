seed: 202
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
  uniform_init: false
  mlp_taper: 0.0
  gain_split: 0.0
  tie_head: false
  shortcut: true
  skips: false
  value_embeddings: 1
  ngrams: 3
  ngram_rows: 65536
  recall: 2
  topic: true
  unigram_bias: true
  softcap: 30.0
  score_padding: false
  kernels: auto
  fp8_head: false
  fp8: false
  attention: auto
train:
  steps: 26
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
      lr: 0.05
      momentum: 0.85
      nesterov: true
      weight_decay: 0.0
      cautious: false
      coefficients: polar_express
      iterations: 3
      prescale: frobenius
      normuon: false
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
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
      bias_correction: true
  head:
    use: softmax_muon
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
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
      bias_correction: true
    muon:
      lr: 0.07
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
      beta2: 0.6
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
      lr: 1.0
      beta2: 0.6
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
      lr: 0.04
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-10
      weight_decay: 0.0
      bias_correction: true
  schedule:
    warmup: 0.0
    cooldown: 0.55
    floor: 0.1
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
