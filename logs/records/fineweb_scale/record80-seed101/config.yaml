seed: 101
run:
  dir: null
data:
  source: shards
  val_source: null
  vocab_size: 8192
  val_tokens: 131072
  val_offset: 0
  skip_tokens: 0
  shuffle: true
  text_column: text
  encoding: utf-8
  tokenizer: gpt2
  val_bytes: null
  weights: null
model:
  architecture: record
  layers: 11
  width: 64
  head_dim: 32
  attention_ratio: 1.0
  kv_heads: 0
  mlp_ratio: 4.0
  positions: rotary
  rope_theta: 0.0
  position_rows: 0
  qk_norm: true
  attention_scale: 0.141
  key_offset: true
  attention_span: 0
  document_mask: true
  activation: relu2
  norm: rms
  norm_eps: null
  bias: false
  head_bias: true
  zero_init: true
  uniform_init: false
  mlp_taper: 0.0
  gain_split: 0.0
  tie_head: false
  shortcut: true
  skips: false
  value_embeddings: 1
  ngrams: 2
  ngram_rows: 40960
  ngram_signs: 0
  ngram_sharded: false
  ngram_bf16: false
  recall: 0
  topic: false
  pointer: 0
  pointer_window: 2048
  pointer_val_window: 8192
  unigram_bias: false
  softcap: 23.0
  softcap_shape: sigmoid
  score_padding: true
  kernels: auto
  fp8_head: true
  fp8: false
  attention: auto
  record:
    no_attention: []
    long:
    - 3
    - 10
    long_extra: 16
    long_val_window: 320
    yarn:
    - 16
    - 48
    - 80
    - 96
    paired:
    - 0
    - 2
    - 5
    - 9
    narrow_keys: []
    narrow_scale: 0.13
    narrow_values: []
    values:
    - 1
    - 2
    - 8
    - 9
    - 10
    exclusive: []
    head_gates: true
    split_heads: true
    scales: true
    smear: true
    skip:
    - 3
    - 6
    backout: 7
    shared_input: 7
    shortcut_gates: false
    dense: false
    xor_bigrams: true
    tied_until: 0.65
train:
  init_from: null
  steps: 185
  seq_len: 256
  val_seq_len: 256
  batch_tokens: 2048
  micro_tokens: 2048
  batch_ramp:
  - 1.0
  - 2.0
  - 3.0
  - 3.0
  ramp_by: rows
  lr_ramp:
  - 2.0
  - 3.04
  - 3.46
  - 3.46
  sum_loss: true
  parts:
  - 12.0
  - 12.0
  - 12.0
  - 1.0
  document_tokens:
  - 112
  - 256
  - 256
  - 256
  windows:
  - 16
  - 48
  - 80
  - 96
  candidates:
  - 0
  ahead:
  - 0.5
  - 0.25
  ahead_until: 0.6486486
  observe: counts
  target_loss: 5.3
  val_every: 0
  save_every: null
  keep_checkpoints: 2
  log_every: null
  compile: auto
  compile_blocks: true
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
      lr: 0.023
      momentum: 0.95
      nesterov: true
      weight_decay: 1.2
      cautious: true
      squared_decay: true
      coefficients: polar_express
      iterations: 5
      prescale: frobenius
      normuon: true
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
    soap:
      lr: 0.03
      beta1: 0.9
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      refresh_every: 10
      refresh: cholesky
      refresh_ramp: false
      stagger: false
      one_sided: false
      max_side: 4096
      factorized: false
      orthogonalize: true
    soap_muon:
      lr: 0.02
      momentum: 0.95
      nesterov: true
      weight_decay: 0.0
      cautious: false
      squared_decay: false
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
      restraint: 0.0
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
    use: cautious_adam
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
      lazy: false
    adamw:
      lr: 0.01
      beta1: 0.5
      beta2: 0.999
      eps: 1.0e-10
      weight_decay: 0.0
      bias_correction: true
    cautious_adam:
      lr: 0.024
      beta1: 0.5
      beta2: 0.95
      eps: 6.1035e-15
      weight_decay: 0.75
      every: 2
    muon:
      lr: 0.045
      momentum: 0.8
      nesterov: true
      weight_decay: 0.0
      cautious: false
      squared_decay: false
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
    use: cautious_adam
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
    cautious_adam:
      lr: 0.024
      beta1: 0.5
      beta2: 0.95
      eps: 6.1035e-15
      weight_decay: 0.75
      every: 2
    row_adam:
      lr: 0.8
      beta2: 0.8
      eps: 1.0e-10
      decay_idle: false
      weight_decay: 0.0
  ngram:
    use: cautious_adam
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
    cautious_adam:
      lr: 0.6
      beta1: 0.75
      beta2: 0.95
      eps: 6.1035e-15
      weight_decay: 0.025
      every: 2
    row_adam:
      lr: 0.6
      beta2: 0.8
      eps: 1.0e-10
      decay_idle: false
      weight_decay: 0.0
  vector:
    use: cautious_adam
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
      eps: 1.0e-10
      weight_decay: 0.0
      bias_correction: true
    cautious_adam:
      lr: 0.008
      beta1: 0.9
      beta2: 0.95
      eps: 6.1035e-15
      weight_decay: 0.0
      every: 2
  schedule:
    warmup: 0.0
    cooldown: 0.583784
    floor: 0.15
    fixed_floor: true
    shape: linear
    power: 1.0
    horizon: 0.972973
    momentum_warmup: 0.2027027
    momentum_cooldown: 0.0337838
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
  groups:
  - match: '*.mlp.up.weight'
    only: muon
    lr_scale: null
    weight_decay: 2.4
    role: null
    beta1: null
    beta2: null
    gate: null
  - match: '*.mlp.down.weight'
    only: muon
    lr_scale: 4.0
    weight_decay: 0.3
    role: null
    beta1: null
    beta2: null
    gate: null
  - match: values.*
    only: cautious_adam
    lr_scale: 75.0
    weight_decay: 0.025
    role: null
    beta1: 0.75
    beta2: null
    gate: null
  - match: '*.keep'
    only: cautious_adam
    lr_scale: 5.0
    weight_decay: null
    role: null
    beta1: null
    beta2: null
    gate: null
  - match: '*.scales'
    only: cautious_adam
    lr_scale: 5.0
    weight_decay: null
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  - match: '*.scale'
    only: cautious_adam
    lr_scale: 5.0
    weight_decay: null
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  - match: dense.weight
    only: cautious_adam
    lr_scale: 5.0
    weight_decay: null
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  - match: '*_gate.weight'
    only: cautious_adam
    lr_scale: null
    weight_decay: 0.005
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  - match: smear.gate.weight
    only: cautious_adam
    lr_scale: 0.01
    weight_decay: null
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  - match: '*.skip.gate.weight'
    only: cautious_adam
    lr_scale: 0.05
    weight_decay: null
    role: null
    beta1: null
    beta2: 0.99
    gate: null
  clip: 0.0
wandb:
  mode: disabled
  project: gpt-speedrun
  entity: null
  group: race18
