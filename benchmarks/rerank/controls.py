"""What the reranker is measured against. The learned ones read the same inputs through the same table."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import owners
from distgrow.rerank.batches import ListBatch
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import MASKED_LOGIT, PositionEmbedding
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel

WATCHED = "ndcg@10"  # picks a sorting control's epoch: the whole list is steadier than its first three
_ARRANGEMENTS = 2048  # scored at a time, which keeps the activations in cache


def sort_by_own_logit(network: DCDRModel, lists: Encoded) -> Tensor:
    """[lists, candidates] a sort by the part of the evaluator that does not see the order."""
    logits = network.evaluator.alone(lists.x)[..., 0].masked_fill(~lists.layout.is_candidate, MASKED_LOGIT)
    return logits.argsort(dim=1, descending=True, stable=True)


class _PositionalAttention(torch.nn.Module):
    """An attention layer whose input also has each item's starting position."""

    def __init__(self, attention: torch.nn.Module, length: int, dim: int) -> None:
        super().__init__()
        self.attention = attention
        self.position = PositionEmbedding(length, dim)

    def forward(self, x: Tensor, _: Tensor, real: Tensor) -> Tensor:
        x = x + self.position(torch.arange(x.shape[1]))
        return self.attention(x, x, real)


class Prm(DCDRModel):
    """PRM (Pei et al. 2019): a Transformer over the list, a softmax over its items, and a sort."""

    arrange = sort_by_own_logit

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        attentions = self.encoder.attentions
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.settings.seed)
            attentions[0] = _PositionalAttention(attentions[0], self.settings.rerank.length, self.table.dim)

    def loss(self, logits: Tensor, positive: Tensor, shown: Tensor) -> Tensor:
        return -(logits.masked_fill(~shown, MASKED_LOGIT).log_softmax(1) * positive).sum()

    def list_loss(self, lists: Encoded, batch: ListBatch) -> Tensor:
        logits = lists.layout.visible(self.evaluator.alone(lists.x)[..., 0])
        return self.loss(logits, batch.positive.float(), lists.layout.is_shown)


class _NoAttention(torch.nn.Module):
    """A stand-in for an attention layer, which adds nothing."""

    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Pointwise(Prm):
    """A point-wise network: PRM with no attention between items, and with binary cross-entropy."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.encoder.attentions = torch.nn.ModuleList(_NoAttention() for _ in self.encoder.attentions)

    def loss(self, logits: Tensor, positive: Tensor, shown: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, positive, shown.float(), reduction="sum")


def random_swaps(network: DCDRModel, lists: Encoded) -> Tensor:
    """Keep the random swaps that the evaluator prefers, with as many passes as the beam search may take."""
    generator = torch.Generator().manual_seed(network.settings.seed)
    settings = network.settings.rerank
    layout = lists.layout
    reach = network.operation.reach(layout)
    best = layout.start  # [lists, 1, candidates]
    for _ in range(settings.steps):
        uniform = torch.rand(len(best), 2 * settings.beam, generator=generator, dtype=torch.float64)
        swapped = layout.swapped(best, layout.pick(reach, uniform))
        tried = torch.cat([best, swapped], 1)
        winner = network.evaluator.utility(lists, tried).argmax(1)
        best = tried.take_along_dim(winner[:, None, None], 1)
    return best[:, 0]


def exhaustive(network: DCDRModel, lists: Encoded) -> Tensor:
    """The evaluator's best of every choice and order, for lists that are all of one shape."""
    length = len(lists.layout.positions)
    candidates = len(lists.layout.places)
    arrangements = torch.tensor(list(itertools.permutations(range(candidates), length)))
    chunk_size = math.ceil(_ARRANGEMENTS / len(arrangements))
    winners = []
    for first in range(0, len(lists.x), chunk_size):
        chunk = lists[first : first + chunk_size]
        utility = network.evaluator.utility(chunk, arrangements.expand(len(chunk.x), -1, -1))
        winners.append(utility.argmax(1))
    return arrangements[torch.cat(winners)]


def _shown_items(lists: Lists) -> np.ndarray:
    return lists.item.ids.take(lists.item.code[lists.shown_rows]).to_numpy()


def by_rate(training: Lists, lists: Lists, prior: float) -> np.ndarray:
    """A sort by each item's share of positives in training.

    The share is smoothed by `prior` imagined showings, with the mean share of the item's position.
    """
    labels = training.labels[training.shown_rows]
    position_rate = np.bincount(training.positions, labels) / np.bincount(training.positions)
    training_items = _shown_items(training)
    items = _shown_items(lists)
    catalog = max(training_items.max(), items.max()) + 1
    positives = np.bincount(training_items, labels, minlength=catalog)[items]
    showings = np.bincount(training_items, minlength=catalog)[items]
    rate = (positives + prior * position_rate[lists.positions]) / (showings + prior)
    return lists.shown_rows[np.lexsort([-rate, owners(lists.shown)])]
