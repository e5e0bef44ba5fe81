"""The token-level process: each position keeps its item with chance 1 − β, or else takes another candidate.

That is the pair-wise fading of `distgrow.fading`, over a list's candidates.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import FadingSettings, RerankSettings
from distgrow.data import noise
from distgrow.fading.growing import grow
from distgrow.fading.weights import fading_weights
from distgrow.rerank.layout import Layout


@dataclass(frozen=True)
class TokenLevel:
    """The `Operation` that replaces shown items. Each position is a choice, and each candidate an option."""

    settings: RerankSettings

    def corrupt(self, layout: Layout, t: Tensor, keys: np.ndarray) -> Tensor:
        noisy = layout.start
        uniform = torch.from_numpy(noise.uniform(keys[:, None], layout.positions.numpy()))
        cumulative = self._transition_rows(layout, noisy, t).cumsum(2)
        drawn = (cumulative < uniform[..., None]).sum(2)
        drawn = drawn.minimum(layout.size[:, None] - 1)  # rounding may leave the total short of one
        layout.visible(noisy)[:, 0] = torch.where(layout.is_shown, drawn, layout.positions)
        return noisy

    def step(self, layout: Layout, noisy: Tensor) -> Tensor:
        # Q is symmetric, so the row of R_t is also its column.
        return self._transition_rows(layout, noisy, torch.ones_like(layout.size))

    def posterior(self, layout: Layout, noisy: Tensor, t: Tensor) -> Tensor:
        """One step of growing, with the exact preference ratios."""
        ratios = self._transition_rows(layout, layout.start, t)
        current = layout.visible(noisy).mT
        earlier = grow(ratios, self._fading_weights(layout), current, self._retention(layout))
        return F.normalize(earlier, p=1, dim=2, eps=1e-300) * layout.is_shown[..., None]

    def scores(self, layout: Layout, noisy: Tensor, affinity: Tensor) -> Tensor:
        return affinity[:, 0]

    def reach(self, layout: Layout) -> Tensor:
        return layout.size

    def _retention(self, layout: Layout) -> Tensor:
        """[lists, 1, 1] α_t/α_{t−1}. Growing inverts a step, so it must not be quite 0."""
        size = layout.size.double()[:, None, None]
        # A faded item may draw itself again, so fading must be likelier than β, the chance of a change.
        fading_chance = self.settings.beta * size / (size - 1).clamp_min(1)
        return (1 - fading_chance).clamp_min(1e-6)

    def _fading_weights(self, layout: Layout) -> Tensor:
        """[lists, 1, candidates] μ, which is uniform over a list's candidates."""
        pairwise = FadingSettings(kind="pairwise")
        return fading_weights(layout.is_candidate, layout.size.double()[:, None], pairwise)[:, None]

    def _transition_rows(self, layout: Layout, arrangement: Tensor, t: Tensor) -> Tensor:
        """[lists, positions, candidates] the row of Q̄_t = ᾱ·I + (1 − ᾱ)·μ for each position's item."""
        alpha = self._retention(layout) ** t[:, None, None]
        identity_rows = layout.visible(arrangement).mT == layout.places
        return alpha * identity_rows + (1 - alpha) * self._fading_weights(layout)
