# SOAP with a new eigendecomposition at each refresh.
extends: soap.yaml
optim.hidden.soap: {refresh: eigh}
