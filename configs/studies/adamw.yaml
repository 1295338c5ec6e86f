# AdamW, tuned on hidden.yaml.
extends: hidden.yaml
train.steps: 1040
optim:
  hidden:
    use: adamw
    adamw: {lr: 0.005, beta1: 0.8}
  schedule.warmup: 0.3
