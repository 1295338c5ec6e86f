# The README's optimizer race: a short run of hidden.yaml on the stdlib text, with a tuned learning rate for each optimizer.
extends: hidden.yaml
data.val_tokens: 32768
train: {steps: 150, batch_tokens: 2048, val_every: 25, target_loss: 2.0}
optim:
  hidden:
    muon: {lr: 0.07, momentum: 0.85}
    soap: {lr: 0.014, beta1: 0.72, beta2: 0.9, refresh_ramp: true}
    adamw: {lr: 0.01, beta1: 0.8}
