"""The permutation-level process: keep the list with chance 1 − β, or else swap two positions."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import RerankSettings
from distgrow.data import noise
from distgrow.rerank import cycles
from distgrow.rerank.layout import NO_SWAP, Layout


@dataclass(frozen=True)
class PermutationLevel:
    """The `Operation` that swaps shown items. Its options are to stay, and then each swap of the layout."""

    settings: RerankSettings

    def corrupt(self, layout: Layout, t: Tensor, keys: np.ndarray) -> Tensor:
        beta = self.settings.beta
        steps = int(t.max())
        uniform = torch.from_numpy(noise.uniform(keys[:, None], np.arange(steps)))
        # One number decides both whether to swap and, scaled up again, which swap.
        swaps = torch.where(uniform < beta, layout.pick(layout.shown, uniform / beta), NO_SWAP)
        noisy = layout.start
        for step in range(steps):
            swap = torch.where(step < t, swaps[:, step], NO_SWAP)
            noisy = layout.swapped(noisy, swap[:, None])
        return noisy

    def step(self, layout: Layout, noisy: Tensor) -> Tensor:
        allowed = layout.allowed(layout.shown).double()
        swap_chances = self.settings.beta * allowed / allowed.sum(1, keepdim=True).clamp_min(1)
        stay_chance = 1 - swap_chances.sum(1, keepdim=True)
        return torch.cat([stay_chance, swap_chances], 1)[:, None]

    def posterior(self, layout: Layout, noisy: Tensor, t: Tensor) -> Tensor:
        """By Bayes' rule, in proportion to Q[r, R_t] · Q̄_{t−1}[R₀, r]."""
        beta = self.settings.beta
        option_keys = cycles.keys_around(noisy[:, 0].numpy(), *layout.swaps.numpy())
        prior = cycles.chance(option_keys, layout.shown.numpy(), t.numpy() - 1, beta, self.settings.steps)
        joint = self.step(layout, noisy) * torch.from_numpy(prior)[:, None]
        return F.normalize(joint, p=1, dim=2, eps=1e-300)

    def scores(self, layout: Layout, noisy: Tensor, affinity: Tensor) -> Tensor:
        return F.pad(layout.gains(affinity, noisy), (1, 0))  # staying gains nothing

    def reach(self, layout: Layout) -> Tensor:
        return layout.shown
