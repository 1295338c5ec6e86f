# baselines/track3_46 with a cheap SOAP: bf16 rotations, a batched refresh, and the MLP's long sides at every eighth step.
# UNVERIFIED on FineWeb. The thirty more steps are what that entry reports for a far rarer refresh (docs/findings.md).
extends: baselines/track3_46
train.steps: 2720
optim.hidden.soap_muon: {refresh: cholesky, refresh_long_every: 8, refresh_ramp: true, exact: false}
