# SOAP with Adafactor's second moment.
extends: soap.yaml
optim.hidden.soap: {factorized: true}
