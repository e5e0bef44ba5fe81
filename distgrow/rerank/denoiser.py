"""The denoiser: p(R_{t−1} = r | R_t, c) ∝ Q[r, R_t] · exp Σ affinity[position, r's item there].

By Bayes' rule the exponent is then log p(r | c), up to a constant: the likelihood that the search climbs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import MASKED_LOGIT, Attention, NeighbourMixer, perceptron


class Denoiser(nn.Module):
    """The network that gives each candidate's affinity for each position, given the feedback c."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim = settings.model.dim
        length = settings.rerank.length
        self.in_order = NeighbourMixer(length, dim)
        self.attention = Attention(dim, settings.model.heads)
        self.feedback = nn.Parameter(torch.randn(2 * length, dim))  # each position's negative, then positive
        self.query = perceptron(dim, dim)
        self.key = perceptron(dim, dim)
        self.log_scale = nn.Parameter(torch.tensor(math.log(8)))

    def forward(self, lists: Encoded, arrangement: Tensor, positive: Tensor) -> Tensor:
        """Affinities [lists, beams, positions, candidates], given c [lists, beams or 1, positions]."""
        layout = lists.layout
        negative_rows = (2 * layout.positions).clamp_max(len(self.feedback) - 2)
        feedback_rows = torch.where(positive.bool(), negative_rows + 1, negative_rows)
        x = self.in_order(lists.x, layout, arrangement) + F.embedding(feedback_rows, self.feedback)
        x = x + self.attention(x, x, layout.is_shown[:, None])
        queries = F.normalize(self.query(x), dim=3).flatten(1, 2)  # [lists, beams × positions, dim]
        keys = F.normalize(self.key(lists.x), dim=2)  # [lists, candidates, dim]
        cosines = (queries @ keys.mT).unflatten(1, x.shape[1:3])
        return cosines.float() * self.log_scale.exp()

    def gains(self, lists: Encoded, arrangement: Tensor) -> Tensor:
        """[lists, beams, swaps] how each swap changes the log likelihood that all feedback is positive."""
        all_positive = lists.layout.is_shown[:, None]
        affinity = self(lists, arrangement, all_positive)
        return lists.layout.gains(affinity, arrangement)


def divergence(target: Tensor, logits: Tensor) -> Tensor:
    """[lists] KL(target ‖ softmax(logits)) over the options, summed over the choices.

    Both are [lists, choices, options].
    """
    log_probabilities = logits.clamp_min(MASKED_LOGIT).log_softmax(2)
    return F.kl_div(log_probabilities, target, reduction="none").sum((1, 2))
