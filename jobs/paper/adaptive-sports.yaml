# The paper's adaptive model for Amazon Sports. docs/paper.md has the command and the results.
# From its Table 6:
train.lr: 0.0001
model.dim: 256
fading.kind: adaptive
fading.non_preference: 0.2
fading.steps: 20
fading.guidance: 5
# Its model and protocol:
model.head: ratio
model.history: 10
model.cluster_input: 0
model.memory: false
fading.rank: 1
fading.ranking: chain
fading.offset: false
data.keep_seen: true
# distgrow's own:
train.batch: 1024
train.epochs: 12
train.table_lr: 0.15
train.table_decay: 0.4
