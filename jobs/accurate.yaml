# For a large, sparse catalog when accuracy is worth a GPU: about thirty times the default's arithmetic.
# Chosen on Brunch's validation events:  distgrow train LOG --out RUN --config jobs/accurate.yaml
model:
  dim: 384
  layers: 2
  dropout: 0.1
train:
  epochs: 5
  lr: 0.0015
  table_lr: 0.1
  table_decay: 3
