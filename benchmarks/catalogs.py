"""The cost of a target and of a top-10 list, on generated catalogs of any size."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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


class Training(NamedTuple):
    """A fresh network, and a call that trains it for one more step."""

    network: RetrievalModel
    step: Callable[[], torch.Tensor]
    targets_per_step: float


def generated(items: int, users: int = USERS) -> Histories:
    log = shop_log(users, items, seed=SEED)
    user = log["user_id"].to_numpy()
    item = log["item_id"].to_numpy().astype(np.int32)
    return Histories.packed(item[stable_order(user)], np.bincount(user))


def start_training(
    settings: Settings, tree: Tree, vectors: torch.Tensor, histories: Histories, comm: Communicator
) -> Training:
    reuse_memory()
    network = RetrievalModel(settings, tree, comm)
    network.initialise(lambda low, high: [(low, vectors[low:high])])
    train_step = TrainStep(network, deepspeed=False)
    batches = Batches(histories, settings.model.history, settings.train.batch, 0)
    numbers = itertools.count()

    def step() -> torch.Tensor:
        return train_step.step(batches.batch(next(numbers)), 1.0)

    return Training(network, step, batches.targets / batches.steps_per_epoch)


def cost(items: int, changes: dict[str, Any], ranked: int = 2000, seconds: float = 3) -> dict[str, float]:
    """Ranking is timed after the few seconds of training, when it prunes less than it will later."""
    from distgrow.partition.build import build_catalog  # the GPU benchmark imports this module without FAISS

    histories = generated(items)
    settings = defaults.resolve(Settings().updated(changes), histories, items, None)
    chunks: list[torch.Tensor] = []
    began = time.perf_counter()
    tree = build_catalog(histories, items, settings, Communicator(), lambda _, chunk: chunks.append(chunk))
    partition_seconds = time.perf_counter() - began

    training = start_training(settings, tree, torch.cat(chunks), histories, Communicator())
    step_seconds = seconds_of(training.step, seconds)
    rank_users = partial(training.network.top_k, histories[:ranked], 10, True, tree.reaching(None))
    return {
        "rank": tree.clusters,
        "partition_seconds": partition_seconds,
        "targets_per_second": training.targets_per_step / step_seconds,
        "users_per_second": ranked / seconds_of(rank_users, 0, least=1),
    }


def dense_cost(
    items: int, device: torch.device, batch_sizes: tuple[int, ...] = (50, 200)
) -> dict[str, float]:
    """Of the paper's method written plainly, at the best of a few batch sizes."""
    histories = generated(items, 2000)
    model = DensePreferGrow(items).to(device)

    def training_rate(size: int) -> float:
        batch = Batches(histories, 50, size, 0).batch(0)
        return batch.targets / seconds_of(partial(model.step, batch), 0, least=2)

    def ranking_rate(users: int) -> float:
        return users / seconds_of(partial(model.top, histories[:users], 10), 0, least=1)

    return {
        "targets_per_second": max(map(training_rate, batch_sizes)),
        "users_per_second": max(map(ranking_rate, (2, 8))),
    }


def useful_flops(network: RetrievalModel, training: Histories) -> float:
    """Of a target, forward and backward: the encoder's products, unmasked attention, and the logits."""
    model = network.settings.model
    tree = network.tree
    batch = Batches(training, model.history, 100_000, 0).batch(0)
    is_visible = np.tril(batch.segments[:, :, None] == batch.segments[:, None, :])
    attended = is_visible.sum() / batch.segments.size
    _, path_rows = tree.paths(batch.target)
    logits = tree.tops + tree.size[tree.group[path_rows]].sum(-1).mean()
    weights = sum(p.numel() for name, p in network.named_parameters() if p.ndim == 2 and name != "top")
    return float(6 * (weights + model.dim * (2 * attended * model.layers + logits)))
