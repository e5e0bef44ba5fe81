"""The layers that the encoder, the denoiser and the evaluator are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.rerank.layout import Layout

HIDDEN = -1e9  # a logit that no softmax picks


def normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def perceptron(dim: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, outputs))


class PositionEmbedding(nn.Module):
    """An embedding for each place. Places beyond those of training share the last."""

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(length, dim))

    def forward(self, places: Tensor) -> Tensor:
        return self.weight[places.clamp_max(len(self.weight) - 1)]


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.pair, self.mix = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor, over: Tensor, real: Tensor) -> Tensor:
        """x [..., n, dim] attends to the `real` [..., m] ones of `over` [..., m, dim]."""
        parts = self.query(x), *self.pair(over).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(-2, -3) for part in parts)
        # Keys come first, since a softmax over a short last axis is slow on a CPU.
        logits = key @ query.mT * query.shape[-1] ** -0.5 + ~real[..., None, :, None] * HIDDEN
        return self.mix((logits.softmax(-2).mT @ value).transpose(-2, -3).flatten(-2))


class NeighbourMixer(nn.Module):
    """Encoded candidates as one arrangement shows them: each with its position and its two neighbours."""

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.position = PositionEmbedding(length, dim)
        self.sides, self.mix = nn.Linear(dim, 4 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x: Tensor, layout: Layout, arrangement: Tensor) -> Tensor:
        """[lists, candidates, dim] → [lists, beams, positions, dim]."""
        # Attention is slow to find a product of two neighbours, so it is given outright.
        own, above, below = self.sides(x).tensor_split([2 * x.shape[2], 3 * x.shape[2]], 2)
        x, own, above, below = (arranged(part, layout, arrangement) for part in (x, own, above, below))
        below = below * layout.is_shown[:, None, :, None]
        neighbours = torch.cat([F.pad(above, (0, 0, 1, -1)), F.pad(below, (0, 0, -1, 1))], 3)
        return x + self.position(layout.positions) + self.mix(own * neighbours)


def arranged(x: Tensor, layout: Layout, arrangement: Tensor) -> Tensor:
    """[lists, candidates, ...] → [lists, beams, positions, ...]."""
    rows = layout.visible(arrangement) + torch.arange(len(x), device=x.device)[:, None, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
