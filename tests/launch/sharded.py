"""What each worker of the sharding test runs."""

import dataclasses
import itertools

import numpy as np
import torch

from distgrow.catalog.topk import log_probabilities
from distgrow.evaluation import metrics
from distgrow.recommendation.ranking import Ranker
from distgrow.training.step import Stepper
from tests import tiny

CASES = list(itertools.product(tiny.PARTITIONS, tiny.HEADS, ["mail", "gloo"]))
CASES += itertools.product(["rank 1", "rank 2", "nested"], ["consistent", "adaptive"], ["triton"])


def measure(run, team):
    """For every head and partition: gradients of one batch, then top-k and metrics after three steps."""
    teams = {"mail": team, "gloo": dataclasses.replace(team, mail=None), "triton": team}
    return {", ".join(case): _measure(*case, teams[case[2]]) for case in CASES}


def _measure(partition, head, way, team):
    changes = tiny.HEADS[head] | {"train.kernels": "auto" if team.device.type == "cpu" else "torch"}
    network = tiny.network(partition, changes, team)
    stepper, batches = Stepper(network, deepspeed=team.size > 1), tiny.batches()
    unit = batches.batch(0).targets / team.size
    loss = stepper.backward(batches.batch(0, team.rank, team.size), unit)
    weight, logits = (team.sum(gradient * unit) for gradient in tiny.table_gradients(network))
    dense = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
    stepper.optimizer.zero_grad()
    if way == "triton":  # its gradients exist only inside its step
        network = tiny.network(partition, changes | {"train.kernels": way}, team)
        stepper = Stepper(network, deepspeed=team.size > 1)
    losses = [
        team.sum(stepper.step(batches.batch(step, team.rank, team.size), 0.3)).item() for step in range(3)
    ]
    ranker, histories = Ranker(network), tiny.histories(users=7, seed=5)
    lists = (each.rank(histories, 5, drop_seen=True) for each in (ranker, Ranker(tiny.mixture(network))))
    items, scores = map(np.concatenate, zip(*lists, strict=True))
    with torch.no_grad():
        given = log_probabilities(network.table, network.search(histories), np.arange(-1, 20).reshape(7, 3))
    return {
        "given": np.exp(given).ravel().tolist(),
        "loss": [team.sum(loss).item(), *losses],
        "dense": dense.tolist(),
        "table": weight.flatten().tolist() + logits.tolist(),
        "items": items.tolist(),
        "scores": scores.ravel().tolist(),
        "metrics": metrics.means(metrics.model_ranks(ranker, histories, histories.item[:7], drop_seen=False)),
        "rows": team.gather(torch.tensor(len(network.sharded_state()["weight"]))).tolist(),
    }
