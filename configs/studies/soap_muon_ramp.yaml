# SOAP-Muon with refreshes that start frequent and grow rare.
extends: soap_muon.yaml
optim.hidden.soap: {refresh_every: 32, refresh_ramp: true}
