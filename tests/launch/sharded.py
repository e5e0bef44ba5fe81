"""What each worker of the sharding test runs."""

import itertools
from collections import ChainMap
from unittest import mock

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.synthetic import shop_log
from distgrow.data.visits import Questions
from distgrow.embedding.topk import log_probabilities
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition import build, cooccurrence
from distgrow.partition.tree import Tree
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.top_k import TopK
from distgrow.training.step import TrainStep
from tests import tiny

# Items, and the clusters of each level.
CATALOGS = (1000, [12]), (20_000, [12, 240]), (400_000, [12, 240, 4800])
# A partition, a head and a variant of the table.
CASES = list(itertools.product(tiny.PARTITIONS, tiny.HEADS, ["default"]))
CASES += itertools.product(["rank 1", "rank 2", "nested"], ["consistent", "adaptive"], ["triton"])
CASES += itertools.product(["rank 1", "nested"], ["consistent"], ["bf16"])


def measure(run, comm):
    """For every head and partition: gradients of one batch, then top-k and metrics after three steps."""
    measured = {", ".join(case): _measure_case(comm, *case) for case in CASES}
    measured["catalog"] = _catalog(comm)
    measured["traffic"] = [_traffic(comm, items, levels) for items, levels in CATALOGS]
    return measured


def _catalog(comm):
    """The partition, built in several chunks and with too many windows to keep. Only worker 0 gets it."""
    data = prepare(ReadRequest(shop_log(1500, 2000)))
    settings = Settings().updated({"model.dim": 8, "fading.rank": 300})
    training = Histories(data.item, data.offsets[:-1], data.offsets[1:])
    vector_sums = {}

    def store(first_row, vectors):
        vector_sums[str(first_row)] = vectors.float().abs().sum().item()

    with (
        mock.patch.object(build, "CHUNK_NUMBERS", 64 * 300),
        mock.patch.object(cooccurrence, "LEAST_WINDOWS", 2000),
    ):
        tree = build.build_catalog(training, len(data.items), settings, comm, store)
    every_sum = dict(ChainMap(*comm.run_on_all(lambda: vector_sums)))
    if tree is None:
        return None
    return {"tree": {name: x.tolist() for name, x in tree.arrays().items()}, "start": every_sum}


def _traffic(comm, items, levels):
    """The bytes that all workers send for a target, besides the dense part's."""
    labels = np.arange(items)[:, None] % np.array(levels)
    network = RetrievalModel(tiny.settings({}), Tree.of(labels, np.ones(items), False), comm)
    train_step = TrainStep(network, deepspeed=False)
    events = np.random.default_rng(0).integers(0, items, 6000).astype(np.int32)
    batches = Batches(Histories.packed(events, np.full(600, 10)), 6, 6000, 0)
    batch = batches.batch(0, comm.rank, comm.world_size)
    before = comm.meter.sent
    train_step.step(batch, 1)
    return comm.all_reduce(torch.tensor(comm.meter.sent - before)).item() / batch.targets


def _measure_case(comm, partition, head, variant):
    changes = tiny.HEADS[head] | {"train.kernels": "auto" if comm.device.type == "cpu" else "torch"}
    if variant == "bf16":
        changes |= {"table.format": "bf16"}
    network = tiny.network(partition, changes, comm)
    train_step = TrainStep(network, deepspeed=comm.world_size > 1)
    first_loss, gradients = _gradients(network, train_step)
    if variant == "triton":  # its gradients exist only inside its step
        network = tiny.network(partition, changes | {"train.kernels": "triton"}, comm)
        train_step = TrainStep(network, deepspeed=comm.world_size > 1)
    losses = [first_loss]
    for step in range(3):
        batch = tiny.batches().batch(step, comm.rank, comm.world_size)
        losses.append(comm.all_reduce(train_step.step(batch, 0.3)).item())
    shard_rows = comm.all_gather(torch.tensor(len(network.sharded_state()["weight"])))
    return gradients | _rankings(network) | {"loss": losses, "rows": shard_rows.tolist()}


def _gradients(network, train_step):
    comm = network.comm
    batch = tiny.batches().batch(0, comm.rank, comm.world_size)
    grad_scale = batch.targets / comm.world_size
    loss, handle = train_step.backward(batch, grad_scale)
    own_part = torch.cat([gradient.flatten() for gradient in tiny.table_gradients(network, handle)])
    table = comm.all_reduce(own_part * grad_scale)
    dense = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
    network.zero_grad()
    return comm.all_reduce(loss).item(), {"dense": dense.tolist(), "table": table.tolist()}


def _rankings(network):
    histories = tiny.histories(users=7, seed=5)
    ranker = TopK(network)
    items, scores = ranker.rank(histories, 5, drop_seen=True)
    rescored_items, rescored_scores = TopK(tiny.mixture(network)).rank(histories, 5, drop_seen=True)
    with torch.no_grad():
        given = log_probabilities(network.table, network.search(histories), np.arange(-1, 20).reshape(7, 3))
    answers = Histories.packed(histories.item[:7], np.ones(7, np.int64))
    questions = Questions(histories, answers, user=np.arange(7))
    return {
        "given": np.exp(given).ravel().tolist(),
        "items": items.tolist() + rescored_items.tolist(),
        "scores": np.append(scores, rescored_scores).tolist(),
        "metrics": metrics.means(metrics.model_hits(ranker, questions, drop_seen=False)),
    }
