"""The denoiser: p(R_{t−1} = r | R_t, c) ∝ Q[r, R_t] · exp Σ affinity[position, r's item there].

By Bayes' rule the exponent is then log p(r | c), up to a constant: the likelihood that the search climbs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import HIDDEN, Attention, NeighbourMixer, perceptron


class Denoiser(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim, length = settings.model.dim, settings.rerank.length
        self.in_order, self.attention = NeighbourMixer(length, dim), Attention(dim, settings.model.heads)
        self.feedback = nn.Parameter(torch.randn(2 * length, dim))
        self.query, self.key = perceptron(dim, dim), perceptron(dim, dim)
        self.log_scale = nn.Parameter(torch.tensor(math.log(8)))

    def forward(self, lists: Encoded, arrangement: Tensor, positive: Tensor) -> Tensor:
        """Scaled cosines [lists, beams, positions, candidates], given c [lists, beams or 1, positions]."""
        layout = lists.layout
        x = self.in_order(lists.x, layout, arrangement)
        asking = x + F.embedding(
            (2 * layout.positions).clamp_max(len(self.feedback) - 2) + positive, self.feedback
        )
        wanted = self.query(asking + self.attention(asking, asking, layout.is_shown[:, None]))
        cosines = F.normalize(wanted, dim=3).flatten(1, 2) @ F.normalize(self.key(lists.x), dim=2).mT
        return cosines.unflatten(1, x.shape[1:3]).float() * self.log_scale.exp()

    def gains(self, lists: Encoded, arrangement: Tensor) -> Tensor:
        """[lists, beams, swaps] how each swap changes the log likelihood that all feedback is positive."""
        return lists.layout.gains(self(lists, arrangement, lists.layout.is_shown[:, None]), arrangement)


def divergence(target: Tensor, logits: Tensor) -> Tensor:
    """[lists] KL(target ‖ softmax(logits)) over the options, summed over the choices."""
    return F.kl_div(logits.clamp_min(HIDDEN).log_softmax(2), target, reduction="none").sum((1, 2))
