"""Tiny networks and batches, with awkward sizes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from distgrow.config import Settings
from distgrow.data.arrays import offsets_of
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import CPU
from distgrow.model.encoder import Encoder
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.own_items import Timeline
from distgrow.rescoring.recipe import Recipe
from distgrow.rescoring.rescored import RescoredModel, shortlists_of
from distgrow.rescoring.shortlist import Sources
from distgrow.rescoring.transitions import Transitions, counted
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
    "model": {
        "dim": 12,
        "layers": 2,
        "heads": 2,
        "history": 6,
        "dropout": 0.2,
        "convolution": 2,
        "cluster_input": 0.5,
    },
    "fading": {
        "kind": "hybrid",
        "offset": True,
        "item_share": 0.7,
        "steps": 4,
        "guidance": 2,
        "non_preference": 0.3,
        "sigma_max": 4,
    },
    "train": {"precision": "fp32", "table_lr": 0.15, "table_decay": 0.4},
}


def histories(users=9, seed=1):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 11, users)
    return Histories.packed(rng.integers(0, ITEMS, lengths.sum()).astype(np.int32), lengths)


def batches():
    return Batches(histories(), length=6, size=30, seed=0)


def settings(changes):
    return Settings().updated(_SMALL).updated(changes)


def network(partition, changes, comm=None):
    """With rows and μ far from their start, and the same whatever the number of workers."""
    chosen = settings(changes)
    tree = Tree.of(PARTITIONS[partition], np.arange(ITEMS) % 5, chosen.has_negative_rows)
    built = RetrievalModel(chosen, tree, comm or Communicator())
    table = built.table
    rng = np.random.default_rng(2)
    every_row = torch.from_numpy(rng.normal(0, 0.3, (len(tree.item), table.dim + 1))).float()
    rows = every_row[table.row_start : table.row_end]
    state = built.sharded_state()
    state["weight"].copy_(rows[:, 1:])
    if "fading" in state:
        state["fading"].add_(rows[:, 0])
    if isinstance(built.encoder, Encoder):
        weight = built.encoder.conv_weight
        weight.data.copy_(torch.from_numpy(rng.normal(0, 0.3, weight.shape)))
    return built


def weights(built):
    """Copies of the dense weights and of this worker's shard."""
    return {name: x.cpu().clone() for name, x in (built.sharded_state() | built.state_dict()).items()}


def stepped(partition, changes, comm=None, steps=2):
    """The losses of some steps, and all weights after them."""
    built = network(partition, changes, comm)
    train_step = TrainStep(built, deepspeed=False)
    losses = [train_step.step(batches().batch(step), 1 / (1 + step)).item() for step in range(steps)]
    return losses, weights(built)


def random_gate(inputs):
    gate = Gate(inputs, units=8)
    gate.out.data.copy_(torch.linspace(-0.5, 0.5, len(gate.out)))
    return gate


def mixture(built, training=None, recipe=None, now=None, **other_sources):
    """The network under a rescorer whose gates are far from their start. This is a collective."""
    training = training or histories()
    recipe = recipe or Recipe(history=True)
    table = built.table
    counts = list(counted(table.tree, table.row_start, table.row_end, training, recipe, now))
    sources = Sources(recipe, Transitions(table, counts), now, **other_sources)

    sample = training[:2]
    if recipe.history and built.settings.data.keep_seen:
        timeline = Timeline.of(sample, recipe)
        of_items = timeline.nominate(np.full((len(sample), 1), -1), filled=0)
        sources = replace(sources, repeats=random_gate(of_items.shape[2] + timeline.user_evidence().shape[1]))
    with torch.no_grad():
        shortlists = shortlists_of(built, sources, sample, built.search(sample))
    return RescoredModel(built, sources, random_gate(shortlists.inputs.shape[2]))


def scoring(rng, sizes, count, dim, precision):
    """For groups of these sizes: queries' groups and skipped rows, then rows, biases, queries and scales."""

    def normal(*shape):
        return torch.from_numpy(rng.normal(size=shape)).float()

    group = rng.integers(0, len(sizes), count)
    start = offsets_of(sizes)[group]
    size = sizes[group]
    skip = np.where((size > 1) & (rng.random(count) < 0.5), start + rng.integers(0, size), -1)
    weight = normal(sizes.sum(), dim)
    bias = normal(sizes.sum())
    queries = (normal(count, dim) * 2 / dim**0.5).to(precision)
    return group, skip, weight, bias, queries, normal(count)


def table_gradients(built, handle):
    """After a backward pass: this worker's part of the gradients of the table and of μ, at full size."""
    table = built.table
    grad_weight = torch.zeros(len(built.tree.item), table.dim)
    grad_logits = torch.zeros(len(built.tree.item))
    grad_hook = None
    if handle.weighted_sums is not None:
        rows, gradient, grad_hook = built.head.replacement.gradients(handle)
        if gradient is not None:
            grad_logits[rows + table.row_start] = gradient
    for rows, gradient in table.gradients(handle, grad_hook):
        grad_weight[rows + table.row_start] += gradient.cpu()
    return grad_weight, grad_logits


def thread_communicators(workers):
    """Workers that are threads of this process, joined by gloo on the loopback interface."""
    store = dist.HashStore()

    def join(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=120)
        gloo = dist.ProcessGroup.BackendType.GLOO
        group = dist.ProcessGroup(store, rank, workers)
        group._register_backend(CPU, gloo, dist.ProcessGroupGloo(store, rank, workers, options))
        group._set_default_backend(gloo)
        return Communicator(rank=rank, world_size=workers, host_group=group)

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(join, range(workers)))
