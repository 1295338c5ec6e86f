# baselines/record80 on one card, at one rank's share of each batch, for one pass over the documents of the GPU track.
# Give it data.source. Its rival is studies/fineweb_gpu.
extends: baselines/record80
data: {val_tokens: 1048576}
train: {steps: 400, batch_tokens: 16384, val_every: 0, target_loss: null}
