# SOAP that rotates only each matrix's shorter side.
extends: soap.yaml
optim.hidden.soap: {one_sided: true, lr: 0.013}
