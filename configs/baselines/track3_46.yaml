# Entry 46 of modded-nanogpt's optimizer track: SOAP-Muon, 2,690 steps. docs/baselines.md lists where this differs.
# Each fraction is a step of the original over 2,690, rounded down.
extends: track3.yaml
model: {uniform_init: true, mlp_taper: 0.3, gain_split: 0.125}
train: {steps: 2690}
optim:
  hidden:
    use: soap_muon
    schedule: {cooldown: 0.887137}  # 2386.4
    soap_muon:
      lr: 0.0375
      momentum: 0.95
      weight_decay: 0.025
      cautious: true
      coefficients: track3
      iterations: 12
      prescale: gram
      outward: 0.5
      row_floor: 0.3825
      pin_radius: true
      beta2: 0.9
      eps: 1.9e-14  # 1e-8 / 524288, as the original sums its loss
      refresh_every: 1
      refresh: power
      one_sided: false
      exact: true
      gate_fade: 0.511152  # 1375
      gate_free: 0.604089  # 1625
  head.adamw: {lr: 0.003125, beta2: 0.99, weight_decay: 0}
  embedding.adamw: {lr: 0.3, beta2: 0.99, weight_decay: 0}
  vector.adamw: {lr: 0.01, beta2: 0.99, weight_decay: 0, bias_correction: false}
  groups:
    - {match: "*.bias", beta2: 0.997}
    - {match: "*.attention.out.bias", beta2: 0.9965}
    - {match: "*.attention.out.weight", gate: true}
  schedule: {horizon: 1.078066, cooldown: 0.525278, power: 1.2, momentum_warmup: 0.111524}  # 2900, 1413, 300
  lookahead: {scale: 0.3, beta: 0.99, start: 0.111524, end: 0.724907}  # 300, 1950
  average: {blend: 0.6, start: 0.892193, span: 0.055762, skip: [embedding]}  # 2400, 150
