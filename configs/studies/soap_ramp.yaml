# SOAP with refreshes that start frequent and grow rare.
extends: soap.yaml
optim:
  hidden.soap: {lr: 0.014, refresh_every: 32, refresh_ramp: true}
  schedule.warmup: 0.02
