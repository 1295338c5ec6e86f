# The defaults under train.init_from on a new text: steps small enough for trained weights, in a short run.
# The learning rates are for GPT-2's width, and are multiplied by (768 / width) to the power 1.5.
train:
  steps: 100  # or one pass over the text, if that is less
  batch_tokens: 4096
  val_every: 25
  compile: false  # auto repays its start-up in a longer run
  warm_up: false
optim:
  hidden:
    use: adamw
    adamw: {lr: 1.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8}
    muon: {lr: 1.0e-3}
    soap: {lr: 1.0e-3}
    soap_muon: {lr: 1.0e-3}
    shampoo: {lr: 1.0e-4}
  head:
    use: adamw
    adamw: {lr: 1.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8}
    softmax_muon: {lr: 1.0e-3}
    muon: {lr: 1.0e-3}
    soap: {lr: 1.0e-4}
  embedding:
    use: adamw
    adamw: {lr: 1.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8}
    row_adam: {lr: 1.0e-4}
  ngram:
    adamw: {lr: 0.01}
    row_adam: {lr: 0.01}
  vector:
    adamw: {lr: 1.0e-4, beta1: 0.9, beta2: 0.95, eps: 1.0e-8}
  schedule: {warmup: 0.1, cooldown: 0.6}
  clip: 1.0
