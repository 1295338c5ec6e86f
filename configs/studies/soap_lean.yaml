# SOAP, one-sided and factorized.
extends: soap_one_sided.yaml
optim.hidden.soap: {factorized: true}
