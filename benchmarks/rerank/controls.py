"""What the reranker is measured against. The learned ones read the same inputs through the same table."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import owners
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import HIDDEN, PositionEmbedding
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel

WATCHED = "ndcg@10"  # picks a sorting control's epoch: the whole list is steadier than its first three
_ARRANGEMENTS = 2048  # scored at a time, which keeps the activations in cache


def sort_by_own_logit(network: DCDRModel, lists: Encoded) -> Tensor:
    logits = network.evaluator.alone(lists.x)[..., 0].masked_fill(~lists.layout.is_candidate, HIDDEN)
    return logits.argsort(dim=1, descending=True, stable=True)


class _Positioned(torch.nn.Module):
    def __init__(self, attention: torch.nn.Module, length: int, dim: int) -> None:
        super().__init__()
        self.attention, self.position = attention, PositionEmbedding(length, dim)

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
            attentions[0] = _Positioned(attentions[0], self.settings.rerank.length, self.table.dim)

    def loss(self, logits: Tensor, positive: Tensor, shown: Tensor) -> Tensor:
        return -(logits.masked_fill(~shown, HIDDEN).log_softmax(1) * positive).sum()

    def forward(self, batch) -> Tensor:
        lists = self.encode(batch.lists, batch.keys)
        logits = lists.layout.visible(self.evaluator.alone(lists.x)[..., 0])
        return self.loss(logits, batch.positive.float(), lists.layout.is_shown)


class _Blind(torch.nn.Module):
    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Pointwise(Prm):
    """The same with no attention between items, and binary cross-entropy."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.encoder.attentions = torch.nn.ModuleList(_Blind() for _ in self.encoder.attentions)

    def loss(self, logits: Tensor, positive: Tensor, shown: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, positive, shown.float(), reduction="sum")


def random_swaps(network: DCDRModel, lists: Encoded) -> Tensor:
    """Climb by the evaluator alone, with as many passes as denoiser and evaluator together may take."""
    generator, layout = torch.Generator().manual_seed(network.settings.seed), lists.layout
    settings, best = network.settings.rerank, layout.start
    for _ in range(settings.steps):
        uniform = torch.rand(len(best), 2 * settings.beam, generator=generator, dtype=torch.float64)
        tried = torch.cat(
            [best, layout.swapped(best, layout.pick(network.operation.reach(layout), uniform))], 1
        )
        best = tried.take_along_dim(network.evaluator.utility(lists, tried).argmax(1)[:, None, None], 1)
    return best[:, 0]


def exhaustive(network: DCDRModel, lists: Encoded) -> Tensor:
    """Every choice and order, for lists that are all of one shape."""
    length, size = len(lists.layout.positions), len(lists.layout.places)
    every = torch.tensor(list(itertools.permutations(range(size), length)))
    step = math.ceil(_ARRANGEMENTS / len(every))
    parts = (lists[first : first + step] for first in range(0, len(lists.x), step))
    return every[
        torch.cat([network.evaluator.utility(p, every.expand(len(p.x), -1, -1)).argmax(1) for p in parts])
    ]


def by_rate(training: Lists, lists: Lists, prior: float) -> np.ndarray:
    """A sort by each item's share of positives in training, which starts from that of its position."""
    seen, position = training.shown_rows, training.positions
    labels, items = training.labels[seen], training.item.ids.take(training.item.code[seen]).to_numpy()
    wanted = lists.item.ids.take(lists.item.code[lists.shown_rows]).to_numpy()
    size = max(items.max(), wanted.max()) + 1
    expected = (np.bincount(position, labels) / np.bincount(position))[lists.positions]
    rate = (np.bincount(items, labels, size)[wanted] + prior * expected) / (
        np.bincount(items, None, size)[wanted] + prior
    )
    return lists.shown_rows[np.lexsort([-rate, owners(lists.shown)])]
