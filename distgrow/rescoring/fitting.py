"""Fit a gate to examples, by the likelihood of their answers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.data.visits import Questions
from distgrow.rescoring.gate import Gate, rescored_logits

MOST_QUESTIONS = 16_000  # that a gate learns from
FOLDS = 2
UNITS = 31  # with the linear path, a product then has a round number of columns
_MOST_STEPS = 1250
_LEAST_STEPS = 60
_MOST_EPOCHS = 5
_BATCH = 64
_PEAK_LR = 0.006
_BETAS = (0.9, 0.98)
_WEIGHT_DECAY = 0.01
PENALTY = 5.0  # on the squared weights, against the loss summed over questions
_FEW_QUESTIONS = 2000  # with fewer, these penalties are tried too
_STRONGER_PENALTIES = (60.0, 2000.0)
_STANDARDISING_QUESTIONS = 1000  # from which the inputs' mean and spread are taken
_LEAST_SPREAD = 0.05
_LIST_LENGTH = 10  # a basket's items share its weight as they do in NDCG at this length


@dataclass(frozen=True)
class Examples:
    """Questions with their shortlists. The last of `places + 1` stands for all items that are not listed."""

    items: np.ndarray  # [questions, places]
    scores: Tensor  # [questions, places + 1] the logits before the gate
    inputs: Tensor  # [questions, places, inputs] in fp16
    labels: Tensor  # [questions, places + 1] the weight of the answers there
    user: np.ndarray  # [questions]

    @staticmethod
    def joined(parts: list[Examples]) -> Examples:
        """It empties `parts`, so that the inputs are never held twice."""
        items = np.concatenate([part.items for part in parts])
        scores = torch.cat([part.scores for part in parts])
        labels = torch.cat([part.labels for part in parts])
        user = np.concatenate([part.user for part in parts])
        inputs = torch.empty(len(items), *parts[0].inputs.shape[1:], dtype=torch.float16)
        stop = len(items)
        while parts:
            last = parts.pop().inputs
            inputs[stop - len(last) : stop] = last
            stop -= len(last)
        return Examples(items, scores, inputs, labels, user)

    @torch.no_grad()
    def rescored(self, gate: Gate, questions: Tensor) -> Tensor:
        """[questions, places] the logits of some questions' items under a gate."""
        parts = [self.scores[part, :-1] + gate(self.inputs[part].float()) for part in questions.split(_BATCH)]
        return torch.cat(parts)


def labels_of(is_answer: np.ndarray, elsewhere: np.ndarray, questions: Questions) -> Tensor:
    """From the places that hold an answer, and how many answers [questions] lie among the other items."""
    ideal_gains = np.cumsum(1 / np.log2(np.arange(_LIST_LENGTH) + 2))
    weight = 1 / ideal_gains[np.minimum(questions.answers.lengths, _LIST_LENGTH) - 1]
    return torch.from_numpy(np.column_stack([is_answer, elsewhere]) * weight[:, None]).float()


def penalties_for(examples: Examples) -> tuple[float, ...]:
    """Those that are worth comparing."""
    return (PENALTY, *_STRONGER_PENALTIES) if len(examples.user) < _FEW_QUESTIONS else (PENALTY,)


def cross_fit(examples: Examples, penalty: float, precision: torch.dtype) -> tuple[Gate, np.ndarray]:
    """Fit one gate for each fold of the users, to the questions of the other folds.

    Returns the mean of the gates, and each question's logits under the gate that has not seen its user.
    """
    fold_of_question = torch.from_numpy(np.unique(examples.user, return_inverse=True)[1] % FOLDS)
    rescored = torch.empty(examples.items.shape)
    gates = []
    for fold in range(FOLDS):
        others = torch.nonzero(fold_of_question != fold)[:, 0]
        gates.append(train_gate(examples, others, penalty, precision, seed=fold))
        own = torch.nonzero(fold_of_question == fold)[:, 0]
        rescored[own] = examples.rescored(gates[-1], own)
    return Gate.mean_of(gates), rescored.numpy()


def train_gate(
    examples: Examples, questions: Tensor, penalty: float, precision: torch.dtype, seed: int = 0
) -> Gate:
    """A new gate, trained on these `questions` alone, with matrix products in this `precision`."""
    gate = Gate(examples.inputs.shape[2], UNITS, seed)
    questions = questions[examples.labels[questions].sum(1) > 0]
    if not len(questions):
        return gate
    centre, spread = _mean_and_spread(examples, questions)
    steps = int(np.clip(math.ceil(_MOST_EPOCHS * len(questions) / _BATCH), _LEAST_STEPS, _MOST_STEPS))
    penalty /= examples.labels[questions].sum().item()
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(gate.parameters(), betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)

    for step in range(steps):
        batch = questions[torch.randperm(len(questions), generator=generator)[:_BATCH]]
        inputs = examples.inputs.index_select(0, batch).sub_(centre).div_(spread).to(precision)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16, cache_enabled=False):
            log_factors = gate(inputs)
        log_probabilities = rescored_logits(examples.scores[batch], log_factors.float()).log_softmax(1)
        labels = examples.labels[batch]
        likelihood = (log_probabilities.masked_fill(labels == 0, 0) * labels).sum() / labels.sum()
        squared_weights = gate.weight.square().sum() + gate.out.square().sum()
        (penalty * squared_weights - likelihood).backward()
        # The rate stays at its peak for half of the steps, and then falls to zero.
        optimizer.param_groups[0]["lr"] = _PEAK_LR * min(1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    gate.take_raw_inputs(centre.float(), spread.float())
    return gate


def _mean_and_spread(examples: Examples, questions: Tensor) -> tuple[Tensor, Tensor]:
    """Of each input, in fp16."""
    sampled = questions[:: max(1, len(questions) // _STANDARDISING_QUESTIONS)]
    sample = examples.inputs[sampled][examples.scores[sampled, :-1].isfinite()].float()
    spread = sample.std(0, correction=0).nan_to_num()
    # Nothing can be learned of an input that never varies, so it must have no effect when it does.
    spread = torch.where(spread > 0, spread.clamp_min(_LEAST_SPREAD), torch.inf)
    return sample.mean(0).nan_to_num().half(), spread.half()
