# Record 80 of modded-nanogpt's main track: FineWeb to 3.28 in 393M tokens. docs/fineweb.md explains each key, and
# docs/baselines.md has the proof that this computes what the record's script does.
data:
  source: fineweb10B
  vocab_size: 50257
  val_tokens: 10485760
  shuffle: false
model:
  architecture: record
  layers: 11
  width: 768
  head_dim: 128
  mlp_ratio: 4
  attention_scale: 0.1
  key_offset: true
  document_mask: true
  ngrams: 2
  ngram_rows: 251520
  softcap: 23
  softcap_shape: sigmoid
  score_padding: true
  fp8_head: true
  record:
    long: [3, 10]
    long_val_window: 2560
    yarn: [128, 384, 640, 768]
    paired: [0, 2, 5, 9]
    values: [1, 2, 8, 9, 10]
    skip: [3, 6]
    backout: 7
    shared_input: 7
    xor_bigrams: true
    tied_until: 0.65
train:
  steps: 1480
  parts: [12, 12, 12, 1]
  seq_len: 16384
  val_seq_len: 262144
  batch_tokens: 131072
  batch_ramp: [1, 2, 3, 3]
  ramp_by: length  # always 8 rows, one for each of the record's ranks
  lr_ramp: [1, 1.52, 1.73, 1.73]
  sum_loss: true
  document_tokens: [896, 2048, 2048, 2048]
  windows: [128, 384, 640, 768]
  ahead: [0.5, 0.25]
  ahead_until: 0.6486486  # 960 steps
  val_every: 250
  target_loss: 3.28
optim:
  hidden:
    use: muon
    muon: {lr: 0.023, momentum: 0.95, weight_decay: 1.2, cautious: true, squared_decay: true, normuon: true}
  # The record sums a rank's losses, 16,384 at first, so its epsilon of 1e-10 is divided by that.
  head:
    use: cautious_adam
    cautious_adam: {lr: 0.008, beta1: 0.5, beta2: 0.95, eps: 6.1035e-15, weight_decay: 0.75, every: 2}
  embedding:
    use: cautious_adam
    cautious_adam: {lr: 0.008, beta1: 0.5, beta2: 0.95, eps: 6.1035e-15, weight_decay: 0.75, every: 2}
  ngram:
    use: cautious_adam
    cautious_adam: {lr: 0.6, beta1: 0.75, beta2: 0.95, eps: 6.1035e-15, weight_decay: 0.025, every: 2}
  vector:
    use: cautious_adam
    cautious_adam: {lr: 0.008, beta1: 0.9, beta2: 0.95, eps: 6.1035e-15, every: 2}
  groups:
    # The record's steps are 2 and 4 times the base on these. Our Muon gives a tall matrix its 2, but not in the decay.
    - {match: "*.mlp.up.weight", only: muon, weight_decay: 2.4}
    - {match: "*.mlp.down.weight", only: muon, lr_scale: 4, weight_decay: 0.3}
    - {match: "values.*", only: cautious_adam, lr_scale: 75, beta1: 0.75, weight_decay: 0.025}
    - {match: "*.keep", only: cautious_adam, lr_scale: 5}
    - {match: "*.scales", only: cautious_adam, lr_scale: 5, beta2: 0.99}
    - {match: "*.scale", only: cautious_adam, lr_scale: 5, beta2: 0.99}
    - {match: "dense.weight", only: cautious_adam, lr_scale: 5, beta2: 0.99}
    - {match: "*_gate.weight", only: cautious_adam, beta2: 0.99, weight_decay: 0.005}
    - {match: "smear.gate.weight", only: cautious_adam, lr_scale: 0.01, beta2: 0.99}
    - {match: "*.skip.gate.weight", only: cautious_adam, lr_scale: 0.05, beta2: 0.99}
  schedule:
    warmup: 0
    horizon: 0.972973  # step 1,440
    cooldown: 0.583784  # from step 576
    floor: 0.15
    fixed_floor: true
    momentum_warmup: 0.2027027  # 300 steps
    momentum_cooldown: 0.0337838  # 50 steps
    momentum_start: 0.85
