"""Lists of different lengths side by side, and the swaps between their places.

An *arrangement* [lists, beams, candidates] names the candidate at each place, by its place in the starting
order. A list's first `shown` places are its *positions*. The candidates in its other places are not shown.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

NO_SWAP = -1  # in place of a swap's number


@dataclass(frozen=True)
class Layout:
    """The shape of a padded batch of lists. A swap is known by its number, a column of `swaps`."""

    shown: Tensor  # [lists] how many candidates each shows: the paper's l_o
    size: Tensor  # [lists] how many it has: l_s
    positions: Tensor  # 0, 1, ... to the most that any list shows
    places: Tensor  # 0, 1, ... to the most candidates of any list
    swaps: Tensor  # [2, swaps] a position, and a later place

    @staticmethod
    def of(shown: Tensor, size: Tensor) -> Layout:
        positions = torch.arange(int(shown.max()))
        places = torch.arange(int(size.max()))
        swaps = torch.triu_indices(len(positions), len(places), offset=1)
        return Layout(shown, size, positions, places, swaps)

    def to(self, device: torch.device) -> Layout:
        return Layout(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def __getitem__(self, which: Tensor | slice) -> Layout:
        """Some of the lists, with the same padding."""
        return replace(self, shown=self.shown[which], size=self.size[which])

    @property
    def is_shown(self) -> Tensor:
        """[lists, positions] false for padding."""
        return self.positions < self.shown[:, None]

    @property
    def is_candidate(self) -> Tensor:
        """[lists, candidates] false for padding."""
        return self.places < self.size[:, None]

    @property
    def start(self) -> Tensor:
        """[lists, 1, candidates] the starting order, as a new arrangement."""
        return self.places.repeat(len(self.shown), 1, 1)

    def visible(self, x: Tensor) -> Tensor:
        """A view of the positions: [..., candidates] → [..., positions]."""
        return x[..., : len(self.positions)]

    def allowed(self, reach: Tensor) -> Tensor:
        """[lists, swaps] whether a swap is between a list's positions and its first `reach` places."""
        position, place = self.swaps
        return (position < self.shown[:, None]) & (place < reach[:, None])

    def pick(self, reach: Tensor, uniform: Tensor) -> Tensor:
        """An allowed swap for each uniform number [lists, draws], or `NO_SWAP` where a list has none."""
        allowed_before = F.pad(self.allowed(reach).cumsum(1), (1, 0))
        count = allowed_before[:, -1:]
        nth_allowed = (uniform * count).long()
        swap = torch.searchsorted(allowed_before, nth_allowed, right=True) - 1
        return torch.where(count > 0, swap, NO_SWAP)

    def swapped(self, arrangement: Tensor, swap: Tensor) -> Tensor:
        """Each arrangement after its swap [lists, beams]."""
        # `NO_SWAP` finds the added last pair, which swaps place 0 with itself.
        pair = F.pad(self.swaps, (0, 1)).T[swap]
        arrangement = arrangement.expand(*swap.shape, -1)
        return arrangement.scatter(2, pair, arrangement.gather(2, pair.flip(2)))

    def gains(self, affinity: Tensor, arrangement: Tensor) -> Tensor:
        """[lists, beams, swaps] how each swap changes Σ affinity[position, its candidate].

        `affinity` is [lists, beams, positions, candidates].
        """
        by_place = affinity.gather(3, arrangement[:, :, None].expand_as(affinity))
        current = by_place.diagonal(0, 2, 3)[..., None]
        # [..., position, place]: what the position gains by taking the candidate that is at that place.
        gain = (by_place - current) * self.is_shown[:, None, :, None]
        # If that place is a position too, it takes the other candidate in return.
        unshown_places = len(self.places) - len(self.positions)
        gain_in_return = F.pad(self.visible(gain).mT, (0, unshown_places))
        position, place = self.swaps
        return (gain + gain_in_return).flatten(2).index_select(2, position * len(self.places) + place)
