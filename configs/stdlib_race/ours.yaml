# This project's entry in the README's race (docs/performance.md): quickstart, cut short and not retuned.
extends: quickstart
data.val_tokens: 32768
train: {steps: 26, val_every: 0, target_loss: 3.0}
