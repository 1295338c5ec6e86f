# Shampoo with refreshes that start frequent and grow rare.
extends: shampoo.yaml
train.steps: 420
optim:
  hidden.shampoo: {lr: 0.014, refresh_every: 32, refresh_ramp: true}
  schedule.warmup: 0.02
