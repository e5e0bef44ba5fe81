"""The permutation-level process: keep the list with chance 1 − β, or else swap two positions.

Its one choice is among R_t itself and then each of its swaps.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import RerankSettings
from distgrow.data import noise
from distgrow.rerank import cycles
from distgrow.rerank.layout import Layout


@dataclass(frozen=True)
class PermutationLevel:
    settings: RerankSettings

    def corrupt(self, layout: Layout, t: Tensor, keys: np.ndarray) -> Tensor:
        steps, beta = int(t.max()), self.settings.beta
        uniform = torch.from_numpy(noise.uniform(keys[:, None], np.arange(steps)))
        swaps = torch.where(uniform < beta, layout.pick(layout.shown, uniform / beta), -1)
        noisy = layout.start
        for step in range(steps):
            noisy = layout.swapped(noisy, torch.where(t > step, swaps[:, step], -1)[:, None])
        return noisy

    def step(self, layout: Layout, noisy: Tensor) -> Tensor:
        allowed = layout.allowed(layout.shown).double()
        swapping = self.settings.beta * allowed / allowed.sum(1, keepdim=True).clamp_min(1)
        return torch.cat([1 - swapping.sum(1, keepdim=True), swapping], 1)[:, None]

    def posterior(self, layout: Layout, noisy: Tensor, t: Tensor) -> Tensor:
        keys = cycles.keys_around(noisy[:, 0].numpy(), *layout.swaps.numpy())
        before = cycles.chance(
            keys, layout.shown.numpy(), t.numpy() - 1, self.settings.beta, self.settings.steps
        )
        return F.normalize(self.step(layout, noisy) * torch.from_numpy(before)[:, None], 1, 2, 1e-300)

    def scores(self, layout: Layout, noisy: Tensor, affinity: Tensor) -> Tensor:
        return F.pad(layout.gains(affinity, noisy), (1, 0))

    def reach(self, layout: Layout) -> Tensor:
        return layout.shown
