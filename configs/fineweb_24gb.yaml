# fineweb for one 24 GB card: smaller tables and shorter validation rows, and so more steps. UNVERIFIED.
extends: fineweb
model:
  ngram_rows: 786432
train:
  steps: 1334
  micro_tokens: 16384
  val_seq_len: 65536
