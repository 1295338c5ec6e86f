# fineweb with record 92's own tables, 16 GB on each of eight 80 GB cards, and so with fewer steps. UNVERIFIED.
extends: fineweb
model:
  ngram_rows: 42301440
train:
  steps: 1196
