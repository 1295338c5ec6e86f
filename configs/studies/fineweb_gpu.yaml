# fineweb, cut as studies/record80_gpu is: an eighth of each batch, and 400/1480 of the steps.
extends: fineweb
data: {val_tokens: 1048576}
model: {ngram_rows: 524288}  # about as many for each token of the run
train: {steps: 331, batch_tokens: 16384, val_every: 0, target_loss: null}
