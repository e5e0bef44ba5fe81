"""Fit the gate, by the likelihood of held-out visits.

Training events would mislead it. A training target is itself in the counts, and the network has learned it
too, so the gate would come to trust both too much.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import owners
from distgrow.data.visits import Questions
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring.gate import Gate, rescored_logits
from distgrow.rescoring.rescored import shortlists_of
from distgrow.rescoring.shortlist import Sources

MOST_QUESTIONS = 16_000  # that the gate learns from
FOLDS = 2  # a run's gate is the mean of one gate for each fold of the users
UNITS_PER_FOLD = 31
_MOST_STEPS = 400
_LEAST_STEPS = 60
_MOST_EPOCHS = 20
_BATCH = 128
_PEAK_LR = 0.01
_BETAS = (0.9, 0.98)
_WEIGHT_DECAY = 0.01
_PENALTY = 5.0  # on the squared weights, against the loss summed over questions
_STANDARDISING_QUESTIONS = 1000  # from which the inputs' mean and spread are taken
_LEAST_SPREAD = 0.05
_LIST_LENGTH = 10  # a basket's items share its weight as they do in NDCG at this length


@dataclass(frozen=True)
class Examples:
    """Questions with their shortlists, ready for a gate."""

    items: np.ndarray  # [questions, places]
    scores: Tensor  # [questions, places] the network's log probabilities
    inputs: Tensor  # [questions, places, inputs] in fp16
    labels: Tensor  # [questions, places + 1] the weight of each place's answer, and then of all other answers
    user: np.ndarray  # [questions]

    @torch.no_grad()
    def rescored(self, gate: Gate, which: Tensor) -> Tensor:
        """The scores of some questions under a gate."""
        parts = [self.scores[part] + gate(self.inputs[part].float()) for part in which.split(_BATCH)]
        return torch.cat([self.scores[:0], *parts])


@torch.no_grad()
def examples_on_rank0(
    network: RetrievalModel, sources: Sources, questions: Questions, chunks: Iterable[slice]
) -> Examples | None:
    """Every worker calls this, and all but the first get None. No history may be empty."""
    items = []
    scores = []
    inputs = None
    for chunk in chunks:
        histories = questions.histories[chunk]
        shortlists = shortlists_of(network, sources, histories, network.search(histories))
        if network.comm.rank != 0:
            continue
        if inputs is None:
            inputs = torch.empty(len(questions), *shortlists.inputs.shape[1:], dtype=torch.float16)
        inputs[chunk] = shortlists.inputs
        items.append(shortlists.items)
        scores.append(shortlists.scores)
    if inputs is None:
        return None
    all_items = np.concatenate(items)
    labels = _labels(network, all_items, questions)
    return Examples(all_items, torch.from_numpy(np.concatenate(scores)), inputs, labels, questions.user)


def _labels(network: RetrievalModel, items: np.ndarray, questions: Questions) -> Tensor:
    """An answer that is neither shortlisted nor within the network's reach has no probability, and no label."""
    answers = questions.answers.compact()
    question = owners(answers.lengths)
    is_reachable = network.known.contain(answers.item)
    if not network.settings.data.keep_seen:
        is_reachable &= ~np.isin(answers.keys(), questions.histories.keys())
    is_answer = answers.contain(items)
    shortlisted = (is_answer & network.known.contain(items)).sum(1)
    elsewhere = np.bincount(question[is_reachable], minlength=len(items)) - shortlisted

    ideal_gains = np.cumsum(1 / np.log2(np.arange(_LIST_LENGTH) + 2))
    weight = 1 / ideal_gains[np.minimum(answers.lengths, _LIST_LENGTH) - 1]
    return torch.from_numpy(np.column_stack([is_answer, elsewhere]) * weight[:, None]).float()


def fit_gate(examples: Examples) -> tuple[Gate, np.ndarray]:
    """Fit one gate for each fold of the users, to the questions of the other folds.

    Returns the mean of the gates, and each question's scores under the gate that has not seen its user.
    """
    stride = max(1, len(examples.user) // _STANDARDISING_QUESTIONS)
    sample = examples.inputs[::stride][examples.scores[::stride].isfinite()].float()
    centre = sample.mean(0).nan_to_num()
    spread = sample.std(0, correction=0).nan_to_num().clamp_min(_LEAST_SPREAD)

    fold_of_question = torch.from_numpy(np.unique(examples.user, return_inverse=True)[1] % FOLDS)
    has_label = examples.labels.sum(1) > 0
    rescored = torch.empty_like(examples.scores)
    gates = []
    for fold in range(FOLDS):
        others = torch.nonzero((fold_of_question != fold) & has_label)[:, 0]
        gates.append(_train(examples, others, centre, spread, seed=fold))
        own = torch.nonzero(fold_of_question == fold)[:, 0]
        rescored[own] = examples.rescored(gates[-1], own)
    return Gate.mean_of(gates), rescored.numpy()


def _train(examples: Examples, questions: Tensor, centre: Tensor, spread: Tensor, seed: int) -> Gate:
    """A new gate, trained on these `questions` alone. Its weights are learned as if on standardised inputs."""
    gate = Gate(len(centre), UNITS_PER_FOLD, seed)
    if not len(questions):
        return gate
    steps = int(np.clip(math.ceil(_MOST_EPOCHS * len(questions) / _BATCH), _LEAST_STEPS, _MOST_STEPS))
    total_weight = examples.labels[questions].sum().item()
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(gate.parameters(), betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)
    for step in range(steps):
        batch = questions[torch.randperm(len(questions), generator=generator)[:_BATCH]]
        inputs = examples.inputs.index_select(0, batch).float()
        log_factors = torch.func.functional_call(gate, gate.for_raw_inputs(centre, spread), inputs)
        logits = rescored_logits(examples.scores[batch], log_factors)
        labels = examples.labels[batch]
        likelihood = (logits.log_softmax(1).nan_to_num(neginf=0) * labels).sum() / labels.sum()
        squared_weights = gate.weight.square().sum() + gate.out.square().sum()
        (_PENALTY / total_weight * squared_weights - likelihood).backward()
        # The rate stays at its peak for half of the steps, and then falls to zero.
        optimizer.param_groups[0]["lr"] = _PEAK_LR * min(1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        gate.load_state_dict(gate.for_raw_inputs(centre, spread))
    return gate
