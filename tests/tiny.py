"""Tiny networks and batches, with awkward sizes."""

import numpy as np
import torch

from distgrow.catalog.team import Team
from distgrow.catalog.tree import Tree
from distgrow.config import Settings
from distgrow.data.arrays import offsets_of
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.fading.weights import has_negative
from distgrow.model.network import Network
from distgrow.training.step import Stepper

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


def stepped(partition, changes, team=None, steps=2):
    """The losses of some steps, and all weights after them."""
    built = network(partition, changes, team)
    stepper = Stepper(built, deepspeed=False)
    losses = [stepper.step(batches().batch(step), 1 / (1 + step)).item() for step in range(steps)]
    return losses, {name: x.cpu() for name, x in (built.sharded_state() | built.state_dict()).items()}


def network(partition, changes, team=None):
    """With rows and μ far from their start, and the same whatever the team."""
    settings = Settings().updated(_SMALL).updated(changes)
    negative = settings.model.head == "ratio" and has_negative(settings.fading)
    tree = Tree.of(PARTITIONS[partition], np.arange(ITEMS) % 5, negative)
    built = Network(settings, tree, team or Team())
    table, rng = built.table, np.random.default_rng(2)
    rows = torch.from_numpy(rng.normal(0, 0.3, (len(tree.item), table.dim + 1))).float()[
        table.low : table.high
    ]
    built.sharded_state()["weight"].copy_(rows[:, 1:])
    if "fading" in built.sharded_state():
        built.sharded_state()["fading"].add_(rows[:, 0])
    built.encoder.taps.data.copy_(torch.from_numpy(rng.normal(0, 0.3, built.encoder.taps.shape)))
    return built


def mixture(built, training=None):
    """With a gate that is far from its start."""
    from distgrow.memory.gate import Gate
    from distgrow.memory.mixture import Mixture
    from distgrow.memory.transitions import Transitions, counted

    gate = Gate()
    gate.out.data.copy_(torch.linspace(-0.5, 0.5, len(gate.out)))
    table = built.table
    return Mixture(
        built,
        Transitions(table, list(counted(table.tree, table.low, table.high, training or histories()))),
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
    rows, amend = len(built.tree.item), None
    weight, logits = torch.zeros(rows, built.table.dim), torch.zeros(rows)
    if built.ratio:
        summed, gradient, amend = built.ratio.replacement.gradients()
        if gradient is not None:
            logits[summed + built.table.low] = gradient
    for touched, gradient in built.table.gradients(amend):
        weight[touched + built.table.low] += gradient.cpu()
    return weight, logits
