# Muon, tuned on hidden.yaml.
extends: hidden.yaml
optim:
  hidden:
    use: muon
    muon: {lr: 0.04, momentum: 0.85, normuon: true, weight_decay: 0.03}
  schedule.warmup: 0.01
