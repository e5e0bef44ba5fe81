# A wider model and a larger batch, for several GPUs and logs of hundreds of millions of events.
# A starting point that has not been tuned:  distgrow train LOG --out RUN --config jobs/large-catalog.yaml
model:
  dim: 128
  heads: 2
train:
  batch: 65536
