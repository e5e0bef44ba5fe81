"""The cost of a target and of a top-10 list, on generated catalogs of any size."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.dense import DensePreferGrow
from benchmarks.timing import seconds_of
from distgrow.config import Settings
from distgrow.data.arrays import stable_order
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.data.synthetic import shop_log
from distgrow.distributed.communicator import Communicator
from distgrow.host_memory import reuse_memory
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.retrieval import defaults
from distgrow.training.step import TrainStep

SEED = 2027  # used for nothing else, so no setting was tuned on these catalogs
USERS = 200_000


def generated(items: int, users: int = USERS) -> Histories:
    log = shop_log(users, items, seed=SEED)
    user = log["user_id"].to_numpy()
    return Histories.packed(log["item_id"].to_numpy().astype(np.int32)[stable_order(user)], np.bincount(user))


def stepping(
    settings: Settings, tree: Tree, vectors: torch.Tensor, training: Histories, comm: Communicator
) -> tuple[RetrievalModel, Callable[[], Any], float]:
    """A fresh network, a call that trains it for a step, and the targets in a step."""
    reuse_memory()
    network = RetrievalModel(settings, tree, comm)
    network.initialise(lambda low, high: [(low, vectors[low:high])])
    train_step, steps = TrainStep(network, deepspeed=False), itertools.count()
    batches = Batches(training, settings.model.history, settings.train.batch, 0)
    return (
        network,
        lambda: train_step.step(batches.batch(next(steps)), 1.0),
        batches.targets / batches.steps_per_epoch,
    )


def cost(items: int, changes: dict[str, Any], ranked: int = 2000, seconds: float = 3) -> dict[str, float]:
    """Ranking is timed after the few seconds of training, when it prunes less than it will later."""
    from distgrow.partition.build import build_catalog

    training = generated(items)
    settings = defaults.resolve(Settings().updated(changes), training, items, None)
    began = time.perf_counter()
    pieces: list[torch.Tensor] = []
    tree = build_catalog(training, items, settings, Communicator(), lambda first, piece: pieces.append(piece))
    partition, vectors = time.perf_counter() - began, torch.cat(pieces)
    network, step, targets = stepping(settings, tree, vectors, training, Communicator())
    rate, allowed = targets / seconds_of(step, seconds), tree.reaching(None)
    ranking = seconds_of(lambda: network.top_k(training[:ranked], 10, True, allowed), 0, least=1)
    return {
        "rank": tree.clusters,
        "partition_seconds": partition,
        "targets_per_second": rate,
        "users_per_second": ranked / ranking,
    }


def dense_cost(
    items: int, device: torch.device, batch_sizes: tuple[int, ...] = (50, 200)
) -> dict[str, float]:
    """At the best of a few batch sizes."""
    training, model = generated(items, 2000), DensePreferGrow(items).to(device)
    batches = [Batches(training, 50, size, 0).batch(0) for size in batch_sizes]
    return {
        "targets_per_second": max(b.targets / seconds_of(lambda b=b: model.step(b), 0, 2) for b in batches),
        "users_per_second": max(
            n / seconds_of(lambda n=n: model.top(training[:n], 10), 0, 1) for n in (2, 8)
        ),
    }


def useful_flops(network: RetrievalModel, training: Histories) -> float:
    """Of a target, forward and backward: the encoder's products, unmasked attention, and the logits."""
    settings, tree, dim = network.settings, network.tree, network.table.dim
    batch = Batches(training, settings.model.history, 100_000, 0).batch(0)
    visible = np.tril(batch.user[:, :, None] == batch.user[:, None, :]).sum() / batch.user.size
    logits = tree.tops + tree.size[tree.group[tree.paths(batch.target)[1]]].sum(-1).mean()
    weights = sum(p.numel() for name, p in network.named_parameters() if p.ndim == 2 and name != "top")
    return float(6 * (weights + dim * (2 * visible * settings.model.layers + logits)))
