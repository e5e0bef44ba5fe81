"""The token-level process: each position keeps its item with chance 1 − β, or else takes another candidate.

That is pair-wise fading over the candidates. Each position is a choice among all of them.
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
    settings: RerankSettings

    def _keep(self, layout: Layout) -> Tensor:
        """[lists, 1, 1] α_t/α_{t−1}. Growing inverts a step, so it must not be quite 0."""
        size = layout.size.double()[:, None, None]
        return (1 - self.settings.beta * size / (size - 1).clamp_min(1)).clamp_min(1e-6)

    def _mu(self, layout: Layout) -> Tensor:
        pairwise = FadingSettings(kind="pairwise")
        return fading_weights(layout.is_candidate, layout.size.double()[:, None], pairwise)[:, None]

    def _faded(self, layout: Layout, arrangement: Tensor, t: Tensor) -> Tensor:
        """Rows of Q̄_t = ᾱ·I + (1 − ᾱ)·μ, one for each position's item."""
        alpha = self._keep(layout) ** t[:, None, None]
        own = layout.visible(arrangement).mT == layout.places
        return alpha * own + (1 - alpha) * self._mu(layout)

    def corrupt(self, layout: Layout, t: Tensor, keys: np.ndarray) -> Tensor:
        noisy, uniform = (
            layout.start,
            torch.from_numpy(noise.uniform(keys[:, None], layout.positions.numpy())),
        )
        drawn = (self._faded(layout, noisy, t).cumsum(2) < uniform[..., None]).sum(2)
        layout.visible(noisy)[:, 0] = drawn.minimum(layout.size[:, None] - 1).where(
            layout.is_shown, layout.positions
        )
        return noisy

    def step(self, layout: Layout, noisy: Tensor) -> Tensor:
        return self._faded(layout, noisy, torch.ones_like(layout.size))

    def posterior(self, layout: Layout, noisy: Tensor, t: Tensor) -> Tensor:
        ratios, here = self._faded(layout, layout.start, t), layout.visible(noisy).mT
        earlier = grow(ratios, self._mu(layout), here, self._keep(layout))
        return F.normalize(earlier, 1, 2, 1e-300) * layout.is_shown[..., None]

    def scores(self, layout: Layout, noisy: Tensor, affinity: Tensor) -> Tensor:
        return affinity[:, 0]

    def reach(self, layout: Layout) -> Tensor:
        return layout.size
