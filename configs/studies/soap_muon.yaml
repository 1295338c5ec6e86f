# SOAP-Muon, tuned on hidden.yaml.
extends: hidden.yaml
train.steps: 440
optim:
  hidden:
    use: soap
    soap: {lr: 0.048, beta1: 0.72, weight_decay: 0.02, orthogonalize: true}
  schedule.warmup: 0.01
