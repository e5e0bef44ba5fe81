"""Lists of different lengths side by side, and the swaps between their places.

An *arrangement* [lists, beams, candidates] names the candidate at each place, by its place in the starting
order. A list's first `shown` places are its positions, and the candidates behind them wait.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    shown: Tensor  # [lists] l_o
    size: Tensor  # [lists] l_s
    positions: Tensor  # 0, 1, ... to the most that any list shows
    places: Tensor  # 0, 1, ... to the most candidates of any list
    swaps: Tensor  # [2, swaps] a position, and a later place

    @staticmethod
    def of(shown: Tensor, size: Tensor) -> Layout:
        positions, places = (torch.arange(int(x.max())) for x in (shown, size))
        return Layout(shown, size, positions, places, torch.triu_indices(len(positions), len(places), 1))

    def to(self, device: torch.device) -> Layout:
        return Layout(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def __getitem__(self, which: Tensor | slice) -> Layout:
        return replace(self, shown=self.shown[which], size=self.size[which])

    @property
    def is_shown(self) -> Tensor:
        """[lists, positions]"""
        return self.positions < self.shown[:, None]

    @property
    def is_candidate(self) -> Tensor:
        """[lists, candidates]"""
        return self.places < self.size[:, None]

    @property
    def start(self) -> Tensor:
        return self.places.repeat(len(self.shown), 1, 1)

    def visible(self, arrangement: Tensor) -> Tensor:
        return arrangement[..., : len(self.positions)]

    def allowed(self, reach: Tensor) -> Tensor:
        """[lists, swaps] those that stay within each list's first `reach` places."""
        return (self.swaps[0] < self.shown[:, None]) & (self.swaps[1] < reach[:, None])

    def pick(self, reach: Tensor, uniform: Tensor) -> Tensor:
        """An allowed swap for each uniform number [lists, draws], or −1 where a list has none."""
        running = F.pad(self.allowed(reach).cumsum(1), (1, 0))
        total = running[:, -1:]
        return torch.where(
            total > 0, torch.searchsorted(running, (uniform * total).long(), right=True) - 1, -1
        )

    def swapped(self, arrangement: Tensor, swap: Tensor) -> Tensor:
        """Each arrangement after its swap [lists, beams]; −1 leaves it as it is."""
        pair = F.pad(self.swaps, (0, 1)).T[swap]
        arrangement = arrangement.expand(*swap.shape, -1)
        return arrangement.scatter(2, pair, arrangement.gather(2, pair.flip(2)))

    def gains(self, affinity: Tensor, arrangement: Tensor) -> Tensor:
        """[lists, beams, swaps] how each swap changes Σ affinity[position, its candidate]."""
        moved = affinity.gather(3, arrangement[:, :, None].expand_as(affinity))
        change = (moved - moved.diagonal(0, 2, 3)[..., None]) * self.is_shown[:, None, :, None]
        back = F.pad(self.visible(change).mT, (0, len(self.places) - len(self.positions)))
        return (change + back).flatten(2).index_select(2, self.swaps[0] * len(self.places) + self.swaps[1])
