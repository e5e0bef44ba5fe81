"""Give a trained network its transition memory.

The gate learns from validation events. A training target is itself in the counts, and the network has
learned it too, so on those the gate would come to trust both too much.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.evaluation import metrics
from distgrow.memory.gate import FOLDS, HIDDEN, Gate, with_rest
from distgrow.memory.mixture import Mixture
from distgrow.memory.transitions import Transitions
from distgrow.model.network import Network
from distgrow.recommendation.ranking import chunks
from distgrow.training.optimizer import DenseOptimizer

STEPS, BATCH, LR = 300, 256, 0.01
PENALTY = 5.0  # on the squared weights, against the loss summed over events


def remember(
    network: Network, training: Histories, histories: Histories, targets: np.ndarray
) -> tuple[Mixture, dict[str, Any]]:
    """Every worker calls this. The first gets the fitted gate, and validation metrics with and without it."""
    transitions = Transitions.count(network.table, training)
    plain, known = Mixture(network, transitions, Gate()), histories.lengths > 0
    if not known.any():  # an empty history gets popular items, with or without the memory
        return plain, {"used": False}
    histories, targets = histories[known], targets[known]
    with torch.no_grad():
        parts = [plain.shortlists(histories[c], network.search(histories[c])) for c in chunks(histories, 1)]
    if network.team.rank:
        return plain, {}
    items, scores, inputs = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
    del parts
    gate, factors = _cross_fitted(inputs, scores, items == torch.from_numpy(targets)[:, None])
    figures = {
        name: metrics.means(np.minimum(metrics.ranks_in(items.numpy(), x.numpy(), targets), metrics.MISS))
        for name, x in (("mixture", scores + factors), ("network", scores))
    }
    used = figures["mixture"]["ndcg@10"] > figures["network"]["ndcg@10"]
    return Mixture(network, transitions, gate), figures | {"used": used}


def _cross_fitted(inputs: Tensor, scores: Tensor, hit: Tensor) -> tuple[Gate, Tensor]:
    """The mean of a gate for each fold, and each event's factors from a gate that has not seen it."""
    sample = inputs[:2000][scores[:2000].isfinite()]
    centre, spread = sample.mean(0).nan_to_num(), sample.std(0, correction=0).nan_to_num().clamp_min(0.05)
    inputs.sub_(centre).div_(spread)
    outcome = torch.cat([hit, ~hit.any(1, keepdim=True)], 1).int().argmax(1)
    fold, factors, gates = torch.arange(len(hit)) % FOLDS, torch.zeros_like(scores), []
    for number in range(FOLDS):
        gates.append(_fitted(inputs, scores, outcome, torch.nonzero(fold != number)[:, 0], number))
        with torch.no_grad():
            factors[number::FOLDS] = gates[-1](inputs[number::FOLDS])
    return Gate.mean_of(gates, centre, spread), factors


def _fitted(inputs: Tensor, scores: Tensor, outcome: Tensor, events: Tensor, seed: int) -> Gate:
    gate, generator = Gate(HIDDEN, seed), torch.Generator().manual_seed(seed)
    optimizer = DenseOptimizer(gate)
    for step in range(STEPS if len(events) else 0):
        batch = events[torch.randperm(len(events), generator=generator)[:BATCH]]
        weights = with_rest(scores[batch], gate(inputs.index_select(0, batch)))
        penalty = PENALTY / len(events) * (gate.weight.square().sum() + gate.out.square().sum())
        (torch.nn.functional.cross_entropy(weights, outcome[batch]) + penalty).backward()
        optimizer.lr = LR * min(1, 2 * (1 - step / STEPS))
        optimizer.step()
        optimizer.zero_grad()
    return gate
