"""What each worker of the sharding test runs."""

import dataclasses
import itertools
from collections import ChainMap

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.synthetic import shop_log
from distgrow.embedding.topk import log_probabilities
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition import build, cooccurrence
from distgrow.partition.tree import Tree
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.top_k import TopK
from distgrow.training.step import TrainStep
from tests import tiny

CATALOGS = (1000, [12]), (20_000, [12, 240]), (400_000, [12, 240, 4800])
CASES = list(itertools.product(tiny.PARTITIONS, tiny.HEADS, ["mail", "gloo"]))
CASES += itertools.product(["rank 1", "rank 2", "nested"], ["consistent", "adaptive"], ["triton"])
CASES += itertools.product(["rank 1", "nested"], ["consistent"], ["bf16"])


def measure(run, comm):
    """For every head and partition: gradients of one batch, then top-k and metrics after three steps."""
    comms = {"mail": comm, "gloo": dataclasses.replace(comm, mail=None), "triton": comm, "bf16": comm}
    measured = {", ".join(case): _measure(*case, comms[case[2]]) for case in CASES}
    return measured | {"catalog": _catalog(comm), "traffic": [_traffic(comm, *each) for each in CATALOGS]}


def _catalog(comm):
    """In several lots, and with too many windows to keep."""
    build.LOT_NUMBERS, cooccurrence.LEAST_WINDOWS, before = (
        64 * 300,
        2000,
        (build.LOT_NUMBERS, cooccurrence.LEAST_WINDOWS),
    )
    data, pieces = prepare(ReadRequest(shop_log(1500, 2000))), {}
    settings = Settings().updated({"model.dim": 8, "fading.rank": 300})
    training = Histories(data.item, data.offsets[:-1], data.offsets[1:])
    tree = build.build_catalog(training, len(data.items), settings, comm, pieces.__setitem__)
    build.LOT_NUMBERS, cooccurrence.LEAST_WINDOWS = before
    sums = comm.run_on_all(
        lambda: {str(first): piece.float().abs().sum().item() for first, piece in pieces.items()}
    )
    return tree and {
        "tree": {name: x.tolist() for name, x in tree.arrays().items()},
        "start": dict(ChainMap(*sums)),
    }


def _traffic(comm, items, levels):
    """The bytes that all workers send for a target, besides the dense part's."""
    labels = np.arange(items)[:, None] % np.array(levels)
    settings = tiny.network("rank 2", {"model.head": "consistent"}).settings
    train_step = TrainStep(
        RetrievalModel(settings, Tree.of(labels, np.ones(items), False), comm), deepspeed=False
    )
    events = np.random.default_rng(0).integers(0, items, 6000).astype(np.int32)
    batch = Batches(Histories.packed(events, np.full(600, 10)), 6, 6000, 0).batch(
        0, comm.rank, comm.world_size
    )
    before = comm.meter.sent
    train_step.step(batch, 1)
    return comm.all_reduce(torch.tensor(comm.meter.sent - before)).item() / batch.targets


def _measure(partition, head, way, comm):
    changes = tiny.HEADS[head] | {"train.kernels": "auto" if comm.device.type == "cpu" else "torch"}
    changes |= {"table.format": "bf16"} if way == "bf16" else {}
    network = tiny.network(partition, changes, comm)
    train_step, batches = TrainStep(network, deepspeed=comm.world_size > 1), tiny.batches()
    unit = batches.batch(0).targets / comm.world_size
    loss = train_step.backward(batches.batch(0, comm.rank, comm.world_size), unit)
    weight, logits = (comm.all_reduce(gradient * unit) for gradient in tiny.table_gradients(network))
    dense = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
    network.zero_grad()
    if way == "triton":  # its gradients exist only inside its step
        network = tiny.network(partition, changes | {"train.kernels": way}, comm)
        train_step = TrainStep(network, deepspeed=comm.world_size > 1)
    losses = [
        comm.all_reduce(train_step.step(batches.batch(step, comm.rank, comm.world_size), 0.3)).item()
        for step in range(3)
    ]
    ranker, histories = TopK(network), tiny.histories(users=7, seed=5)
    lists = (each.rank(histories, 5, drop_seen=True) for each in (ranker, TopK(tiny.mixture(network))))
    items, scores = map(np.concatenate, zip(*lists, strict=True))
    with torch.no_grad():
        given = log_probabilities(network.table, network.search(histories), np.arange(-1, 20).reshape(7, 3))
    return {
        "given": np.exp(given).ravel().tolist(),
        "loss": [comm.all_reduce(loss).item(), *losses],
        "dense": dense.tolist(),
        "table": weight.flatten().tolist() + logits.tolist(),
        "items": items.tolist(),
        "scores": scores.ravel().tolist(),
        "metrics": metrics.means(metrics.model_ranks(ranker, histories, histories.item[:7], drop_seen=False)),
        "rows": comm.all_gather(torch.tensor(len(network.sharded_state()["weight"]))).tolist(),
    }
