# Shampoo, tuned on hidden.yaml.
extends: hidden.yaml
optim:
  hidden:
    use: shampoo
    shampoo: {lr: 0.018, beta1: 0.72, beta2: 0.9, weight_decay: 0.05}
