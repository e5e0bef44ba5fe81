"""Fit the gate, by the likelihood of held-out events.

Training events would mislead it. A training target is itself in the counts, and the network has learned it
too, so the gate would come to trust both too much.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring.gate import FOLDS, UNITS_PER_FOLD, Gate, rescored_logits
from distgrow.rescoring.rescored import RescoredModel, Shortlists
from distgrow.rescoring.transitions import Transitions

MOST_EVENTS = 24_000  # that the gate learns from

_STEPS = 300
_BATCH = 256
_PEAK_LR = 0.01
_BETAS = (0.9, 0.98)
_WEIGHT_DECAY = 0.01
_PENALTY = 5.0  # on the squared weights, against the loss summed over events
_STANDARDISING_EVENTS = 2000  # from which the inputs' mean and spread are taken
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class FittedGate:
    """A gate, and the shortlists of the events that it was fitted to, scored with and without it."""

    gate: Gate
    items: np.ndarray  # [events, places]
    network_scores: np.ndarray  # [events, places]
    rescored_scores: np.ndarray  # [events, places], each event's from a gate that has not seen that event


def fit_gate(
    network: RetrievalModel, transitions: Transitions, chunks: Iterable[Histories], targets: np.ndarray
) -> FittedGate | None:
    """Fit a gate to events, given as their non-empty histories, a chunk at a time, and their `targets`.

    Every worker calls this. Rank 0 does the fitting, and the others get None.
    """
    shortlists = _shortlists_on_rank0(RescoredModel(network, transitions, Gate()), chunks)
    if shortlists is None:
        return None
    scores = torch.from_numpy(shortlists.scores)
    gate, log_factors = _cross_fit(shortlists.inputs, scores, _labels(shortlists.items, targets))
    return FittedGate(gate, shortlists.items, shortlists.scores, (scores + log_factors).numpy())


@torch.no_grad()
def _shortlists_on_rank0(model: RescoredModel, chunks: Iterable[Histories]) -> Shortlists | None:
    is_rank0 = model.network.table.comm.rank == 0
    parts = []
    for histories in chunks:
        part = model.shortlists(histories, model.network.search(histories))
        if is_rank0:
            parts.append(part)
    if not is_rank0:
        return None
    return Shortlists(
        items=np.concatenate([part.items for part in parts]),
        scores=np.concatenate([part.scores for part in parts]),
        inputs=torch.cat([part.inputs for part in parts]),
    )


def _labels(items: np.ndarray, targets: np.ndarray) -> Tensor:
    """[events] each target's place on its shortlist, or the place after the last if it is not there."""
    is_target = items == targets[:, None]
    return torch.from_numpy(np.where(is_target.any(1), is_target.argmax(1), items.shape[1]))


def _cross_fit(inputs: Tensor, scores: Tensor, labels: Tensor) -> tuple[Gate, Tensor]:
    """Fit one gate for each fold, to the events of the other folds. It overwrites `inputs`.

    Returns the mean of the gates, and each event's log factors from the gate that has not seen it.
    """
    sample = inputs[:_STANDARDISING_EVENTS][scores[:_STANDARDISING_EVENTS].isfinite()]
    centre = sample.mean(0).nan_to_num()
    spread = sample.std(0, correction=0).nan_to_num().clamp_min(_LEAST_SPREAD)
    inputs.sub_(centre).div_(spread)

    fold_of_event = torch.arange(len(labels)) % FOLDS
    log_factors = torch.zeros_like(scores)
    gates = []
    for fold in range(FOLDS):
        other_events = torch.nonzero(fold_of_event != fold)[:, 0]
        gate = _train(inputs, scores, labels, other_events, seed=fold)
        with torch.no_grad():
            log_factors[fold::FOLDS] = gate(inputs[fold::FOLDS])
        gates.append(gate)
    return Gate.mean_of(gates, centre, spread), log_factors


def _train(inputs: Tensor, scores: Tensor, labels: Tensor, events: Tensor, seed: int) -> Gate:
    """A new gate, trained on these `events` alone."""
    gate = Gate(UNITS_PER_FOLD, seed)
    if not len(events):
        return gate
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(gate.parameters(), betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)
    for step in range(_STEPS):
        batch = events[torch.randperm(len(events), generator=generator)[:_BATCH]]
        logits = rescored_logits(scores[batch], gate(inputs.index_select(0, batch)))
        squared_weights = gate.weight.square().sum() + gate.out.square().sum()
        penalty = _PENALTY / len(events) * squared_weights
        loss = F.cross_entropy(logits, labels[batch]) + penalty
        loss.backward()
        # The rate stays at its peak for half of the steps, and then falls to zero.
        optimizer.param_groups[0]["lr"] = _PEAK_LR * min(1, 2 * (1 - step / _STEPS))
        optimizer.step()
        optimizer.zero_grad()
    return gate
