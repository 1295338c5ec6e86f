# SOAP, tuned on hidden.yaml.
extends: hidden.yaml
optim:
  hidden:
    use: soap
    soap: {lr: 0.016, beta1: 0.72, beta2: 0.9, weight_decay: 0.05}
