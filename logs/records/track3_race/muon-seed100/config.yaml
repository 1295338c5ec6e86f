seed: 100
run:
  dir: null
data:
  source: shards2048
  val_source: null
  vocab_size: 2048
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
  architecture: gpt
  layers: 4
  width: 128
  head_dim: 64
  attention_ratio: 1.0
  kv_heads: 0
  mlp_ratio: 4.0
  positions: rotary
  rope_theta: 0.0
  position_rows: 0
  qk_norm: true
  attention_scale: 0.12
  key_offset: false
  attention_span: 0
  document_mask: false
  activation: relu2
  norm: rms_gain
  norm_eps: null
  bias: true
  head_bias: true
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
  ngram_signs: 0
  ngram_sharded: false
  ngram_bf16: false
  recall: 0
  topic: false
  pointer: 0
  pointer_window: 2048
  pointer_val_window: 8192
  unigram_bias: false
  softcap: 15.0
  softcap_shape: root
  score_padding: false
  kernels: auto
  fp8_head: false
  fp8: false
  attention: auto
  record:
    no_attention: []
    long: []
    long_extra: 128
    long_val_window: 0
    yarn: []
    paired: []
    narrow_keys: []
    narrow_scale: 0.13
    narrow_values: []
    values: []
    exclusive: []
    head_gates: true
    split_heads: true
    scales: true
    smear: true
    skip: []
    backout: null
    shared_input: null
    shortcut_gates: false
    dense: false
    xor_bigrams: false
    tied_until: 0.0
train:
  init_from: null
  steps: 400
  seq_len: 64
  val_seq_len: null
  batch_tokens: 16384
  micro_tokens: 4096
  batch_ramp:
  - 1.0
  ramp_by: rows
  lr_ramp: []
  sum_loss: false
  parts:
  - 1.0
  document_tokens:
  - 0
  windows:
  - 0
  candidates:
  - 0
  ahead: []
  ahead_until: 0.65
  observe: counts
  target_loss: 3.6
  val_every: 0
  save_every: null
  keep_checkpoints: 2
  log_every: 20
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
      cooldown: 0.7
      floor: null
      shape: null
    muon:
      lr: 0.05
      momentum: 0.88
      nesterov: true
      weight_decay: 0.05
      cautious: false
      squared_decay: false
      coefficients: polar_express
      iterations: 5
      prescale: frobenius
      normuon: true
      normuon_beta: 0.9
      outward: 1.0
      row_floor: 0.0
      pin_radius: false
    soap:
      lr: 0.04
      beta1: 0.9
      beta2: 0.9
      factor_beta: null
      eps: 1.0e-12
      weight_decay: 0.0
      refresh_every: 10
      refresh: cholesky
      refresh_ramp: true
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
      lazy: false
    adamw:
      lr: 0.008
      beta1: 0.7
      beta2: 0.99
      eps: 1.0e-12
      weight_decay: 0.0
      bias_correction: true
    cautious_adam:
      lr: 0.008
      beta1: 0.5
      beta2: 0.95
      eps: 1.0e-14
      weight_decay: 0.0
      every: 1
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
    use: adamw
    args: {}
    schedule:
      warmup: null
      cooldown: null
      floor: null
      shape: null
    adamw:
      lr: 0.5
      beta1: 0.8
      beta2: 0.98
      eps: 1.0e-12
      weight_decay: 0.0
      bias_correction: true
    cautious_adam:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-14
      weight_decay: 0.0
      every: 1
    row_adam:
      lr: 0.8
      beta2: 0.8
      eps: 1.0e-10
      decay_idle: false
      weight_decay: 0.0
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
    cautious_adam:
      lr: 0.3
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-14
      weight_decay: 0.0
      every: 1
    row_adam:
      lr: 0.6
      beta2: 0.8
      eps: 1.0e-10
      decay_idle: false
      weight_decay: 0.0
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
      beta2: 0.98
      eps: 1.0e-12
      weight_decay: 0.0
      bias_correction: true
    cautious_adam:
      lr: 0.008
      beta1: 0.8
      beta2: 0.95
      eps: 1.0e-14
      weight_decay: 0.0
      every: 1
  schedule:
    warmup: 0.01
    cooldown: 0.5
    floor: 0.08
    fixed_floor: false
    shape: linear
    power: 1.0
    horizon: 1.0
    momentum_warmup: 0.3
    momentum_cooldown: 0.0
    momentum_start: 0.8
  lookahead:
    scale: 0.0
    beta: 0.99
    start: 0.1
    end: 0.7
    skip: []
  average:
    blend: 0.6
    start: 0.8
    span: 0.04
    skip: []
  groups: []
  clip: 0.0
wandb:
  mode: disabled
  project: gpt-speedrun
  entity: null
  group: race17
