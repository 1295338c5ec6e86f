# FineWeb to 3.28: record 80 of modded-nanogpt, and most of what was published up to record 92 and since.
# UNVERIFIED: it has not yet run on FineWeb. docs/fineweb.md has each technique's key, and the sum behind the length.
extends: baselines/record80
model:
  mlp_ratio: 3.6667  # 2,816 channels
  attention_scale: 0.085
  ngrams: 3
  ngram_rows: 10575360  # 32 GB in all, which leaves room on one 80 GB card
  ngram_signs: 8192
  ngram_sharded: true
  ngram_bf16: true
  pointer: 128
  score_padding: false
  fp8: true
  record:
    no_attention: [4, 7, 9]
    paired: [0, 2, 5]
    narrow_keys: [0, 1, 2, 5, 8]
    narrow_values: [1, 8]
    values: [1, 2, 8, 10]
    exclusive: [1, 3]
    shortcut_gates: true
    dense: true
    xor_bigrams: false
    tied_until: 0.984
train:
  steps: 1224
  parts: [17, 17, 14, 7, 4, 1]
  batch_ramp: [1, 2, 3, 3, 3, 1]
  ramp_by: rows  # 8, 16 and 24
  lr_ramp: [1, 1.52, 1.73, 1.73, 1.73, 1]
  document_tokens: [896, 2048, 3072, 3072, 3072, 3072]
  windows: [128, 384, 640, 640, 640, 768]
  candidates: [10240, 10240, 14336, 24576, 0, 0]
  ahead_until: 0.5666667  # the first two parts
  keep_checkpoints: 1  # each holds the tables
optim:
  head:
    softmax_muon: {power: 0.5, mix: 0.1, probability_beta: 0.98}  # for use=softmax_muon, with tied_until=0
  ngram:
    # Record 92 steps its tables every second step, and later every fourth, at 0.56 and 0.95. This steps them each time.
    use: row_adam
    row_adam: {lr: 0.34, beta2: 0.975, eps: 6.1035e-15, decay_idle: true, weight_decay: 0.03}
  groups:
    - {match: "*.mlp.up.weight", only: muon, weight_decay: 2.3}
    - {match: "*.mlp.down.weight", only: muon, lr_scale: 3.83, weight_decay: 0.313}
    - {match: "values.*", only: cautious_adam, lr_scale: 70, beta1: 0.75, weight_decay: 0.025}
    - {match: "*.keep", only: cautious_adam, lr_scale: 5}
    - {match: "*.scales", only: cautious_adam, lr_scale: 5, beta2: 0.99}
    - {match: "*.scale", only: cautious_adam, lr_scale: 5, beta2: 0.99}
    - {match: "*_gate.weight", only: cautious_adam, beta2: 0.99, weight_decay: 0.005}
    - {match: "smear.gate.weight", only: cautious_adam, lr_scale: 0.01, beta2: 0.99}
    - {match: "*.skip.gate.weight", only: cautious_adam, lr_scale: 0.05, beta2: 0.99}
    - {match: "*.network.*", only: cautious_adam, lr_scale: 0.25, beta2: 0.99, weight_decay: 0.005}
    - {match: "*shortcuts.network.*", only: cautious_adam, lr_scale: 0.1}
  schedule:
    horizon: 0.9833333  # the start of the last part
    cooldown: 0.787
    floor: 0.3  # high, since the average takes the noise out
    momentum_warmup: 0.245
    momentum_cooldown: 0.04
  average: {blend: 0.65, start: 0.75, span: 0.08, skip: [ngram, vector]}
