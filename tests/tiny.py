"""Tiny networks and batches, with awkward sizes."""

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.data.arrays import offsets_of
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.training.step import TrainStep

ITEMS = 23
# Each item's cluster at each level. Clusters are uneven, and one holds a single item.
_LEAVES = np.repeat(np.arange(6), [1, 2, 3, 4, 6, 7])[np.random.default_rng(0).permutation(ITEMS)]
PARTITIONS = {
    "rank 1": np.zeros((ITEMS, 1), np.int64),
    "rank 2": (_LEAVES // 5)[:, None],
    "rank 6": _LEAVES[:, None],
    "nested": np.stack([np.array([0, 1, 1, 0, 2, 1])[_LEAVES], _LEAVES], 1),
}
HEADS = {"consistent": {"model.head": "consistent"}} | {
    kind: {"model.head": "ratio", "fading.kind": kind, "fading.ranking": "chain"}
    for kind in ("pointwise", "pairwise", "hybrid", "adaptive")
}
HEADS["expected"] = {"model.head": "ratio"}
_SMALL = {
    "model": {"dim": 12, "layers": 2, "heads": 2, "history": 6, "dropout": 0.2},
    "model.convolution": 2,
    "model.cluster_input": 0.5,
    "fading.offset": True,
    "fading.kind": "hybrid",
    "train.table_lr": 0.15,
    "train.table_decay": 0.4,
    "fading": {"item_share": 0.7, "steps": 4, "guidance": 2, "non_preference": 0.3, "sigma_max": 4},
    "train": {"precision": "fp32"},
}


def histories(users=9, seed=1):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 11, users)
    return Histories.packed(rng.integers(0, ITEMS, lengths.sum()).astype(np.int32), lengths)


def batches():
    return Batches(histories(), length=6, size=30, seed=0)


def stepped(partition, changes, comm=None, steps=2):
    """The losses of some steps, and all weights after them."""
    built = network(partition, changes, comm)
    train_step = TrainStep(built, deepspeed=False)
    losses = [train_step.step(batches().batch(step), 1 / (1 + step)).item() for step in range(steps)]
    return losses, {name: x.cpu() for name, x in (built.sharded_state() | built.state_dict()).items()}


def network(partition, changes, comm=None):
    """With rows and μ far from their start, and the same whatever the team."""
    settings = Settings().updated(_SMALL).updated(changes)
    negative = settings.has_negative_rows
    tree = Tree.of(PARTITIONS[partition], np.arange(ITEMS) % 5, negative)
    built = RetrievalModel(settings, tree, comm or Communicator())
    table, rng = built.table, np.random.default_rng(2)
    rows = torch.from_numpy(rng.normal(0, 0.3, (len(tree.item), table.dim + 1))).float()[
        table.row_start : table.row_end
    ]
    built.sharded_state()["weight"].copy_(rows[:, 1:])
    if "fading" in built.sharded_state():
        built.sharded_state()["fading"].add_(rows[:, 0])
    built.encoder.taps.data.copy_(torch.from_numpy(rng.normal(0, 0.3, built.encoder.taps.shape)))
    return built


def mixture(built, training=None):
    """With a gate that is far from its start."""
    from distgrow.rescoring.gate import Gate
    from distgrow.rescoring.rescored import RescoredModel
    from distgrow.rescoring.transitions import Transitions, counted

    gate = Gate()
    gate.out.data.copy_(torch.linspace(-0.5, 0.5, len(gate.out)))
    table = built.table
    return RescoredModel(
        built,
        Transitions(
            table, list(counted(table.tree, table.row_start, table.row_end, training or histories()))
        ),
        gate,
    )


def scoring(rng, sizes, count, dim, precision):
    """For groups of these sizes: queries' groups and skipped rows, then rows, biases, queries and scales."""
    group = rng.integers(0, len(sizes), count)
    start, size = offsets_of(sizes)[group], sizes[group]
    skip = np.where((size > 1) & (rng.random(count) < 0.5), start + rng.integers(0, size), -1)
    shapes = (sizes.sum(), dim), (sizes.sum(),), (count, dim), (count,)
    weight, bias, queries, scale = (torch.from_numpy(rng.normal(size=shape)).float() for shape in shapes)
    return group, skip, weight, bias, (queries * 2 / dim**0.5).to(precision), scale


def table_gradients(built):
    """After a backward pass: this worker's part of the gradients of the table and of μ, at full size."""
    rows, grad_hook = len(built.tree.item), None
    weight, logits = torch.zeros(rows, built.table.dim), torch.zeros(rows)
    if built.ratio:
        summed, gradient, grad_hook = built.ratio.replacement.gradients()
        if gradient is not None:
            logits[summed + built.table.row_start] = gradient
    for touched, gradient in built.table.gradients(grad_hook):
        weight[touched + built.table.row_start] += gradient.cpu()
    return weight, logits
