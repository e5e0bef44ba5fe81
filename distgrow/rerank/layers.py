"""The layers that the encoder, the denoiser and the evaluator are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.rerank.layout import Layout

MASKED_LOGIT = -1e9  # a logit that no softmax picks


def normed(x: Tensor) -> Tensor:
    """Layer normalisation with no parameters."""
    return F.layer_norm(x, x.shape[-1:])


def perceptron(dim: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, outputs))


def arranged(x: Tensor, layout: Layout, arrangement: Tensor) -> Tensor:
    """What each position of each beam shows: [lists, candidates, ...] → [lists, beams, positions, ...]."""
    lists, candidates = x.shape[:2]
    list_offsets = torch.arange(lists, device=x.device)[:, None, None] * candidates
    rows = layout.visible(arrangement) + list_offsets
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def from_above(x: Tensor) -> Tensor:
    """Give each position of x [..., positions, dim] the vector of the one before it, and the first zeros."""
    return F.pad(x, (0, 0, 1, -1))


def from_below(x: Tensor) -> Tensor:
    """Give each position of x [..., positions, dim] the vector of the one after it, and the last zeros."""
    return F.pad(x, (0, 0, -1, 1))


class PositionEmbedding(nn.Module):
    """An embedding for each place. Places beyond those of training share the last."""

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(length, dim))

    def forward(self, places: Tensor) -> Tensor:
        return self.weight[places.clamp_max(len(self.weight) - 1)]


class Attention(nn.Module):
    """Multi-head attention, for short sequences with padding."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(dim, dim)
        self.pair = nn.Linear(dim, 2 * dim)  # keys and values
        self.mix = nn.Linear(dim, dim)  # the output projection

    def forward(self, x: Tensor, context: Tensor, is_real: Tensor) -> Tensor:
        """x [..., n, dim] attends to `context` [..., m, dim], where `is_real` [..., m]."""
        query = self._split_heads(self.query(x))
        key, value = map(self._split_heads, self.pair(context).chunk(2, -1))
        mask = torch.where(is_real[..., None, :, None], 0.0, MASKED_LOGIT)
        # [..., heads, m, n], with keys first, since a softmax over a short last axis is slow on CPUs.
        logits = key @ query.mT * query.shape[-1] ** -0.5 + mask
        attended = logits.softmax(-2).mT @ value
        return self.mix(attended.transpose(-2, -3).flatten(-2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """[..., n, dim] → [..., heads, n, dim / heads]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)


class NeighbourMixer(nn.Module):
    """A layer that puts encoded candidates in an order, and mixes in each one's position and neighbours."""

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.position = PositionEmbedding(length, dim)
        # A candidate's vectors for meeting its two neighbours, for being the one above, and the one below.
        self.sides = nn.Linear(dim, 4 * dim)
        self.mix = nn.Linear(2 * dim, dim)

    def forward(self, x: Tensor, layout: Layout, arrangement: Tensor) -> Tensor:
        """[lists, candidates, dim] → [lists, beams, positions, dim]."""
        dim = x.shape[2]
        sides = self.sides(x).tensor_split([2 * dim, 3 * dim], 2)
        x = arranged(x, layout, arrangement)
        own, as_above, as_below = (arranged(side, layout, arrangement) for side in sides)
        as_below = as_below * layout.is_shown[:, None, :, None]
        neighbours = torch.cat([from_above(as_above), from_below(as_below)], 3)
        # Attention is slow to find a product of two neighbours, so it is given outright.
        return x + self.position(layout.positions) + self.mix(own * neighbours)
