# studies/track3_muon under SOAP-Muon, on the length that reaches the same loss.
extends: track3_muon.yaml
train.steps: 390
optim.hidden:
  use: soap_muon
  soap_muon:
    lr: 0.085
    momentum: 0.88
    weight_decay: 0.05
    restraint: 0.2
    refresh_every: 2
    refresh_long_every: 8
    refresh_ramp: true
