# A space for `distgrow tune --space`: a list is a choice, `low` and `high` a range, and one value is fixed.
train:
  lr: {low: 0.001, high: 0.01, log: true}
  table_lr: {low: 0.04, high: 0.3, log: true}
  table_decay: {low: 0.2, high: 3, log: true}
model:
  dim: [64, 128]
  dropout: {low: 0, high: 0.5}
