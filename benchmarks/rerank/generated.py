"""Lists whose true utility is known, since their clicks come from a formula.

An item has a quality and one of a few kinds. Its click logit is its quality, less a little for each position
down the list, less much more if the item just above it is of the same kind. Logged orders are random.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

KINDS = 3
POSITION_PENALTY = 0.1
REPEAT_PENALTY = 2.0


@dataclass(frozen=True)
class World:
    """A catalog, and the formula of its users' clicks."""

    items: int = 120

    def chances(self, shown: np.ndarray) -> np.ndarray:
        """The chance of a click at each position, for lists of items [..., length]."""
        quality = np.random.default_rng(0).normal(0, 0.8, self.items)
        repeats_kind = np.diff(shown % KINDS, prepend=-1) == 0
        penalty = POSITION_PENALTY * np.arange(shown.shape[-1]) + np.where(repeats_kind, REPEAT_PENALTY, 0)
        return 1 / (1 + np.exp(penalty - quality[shown]))

    def utility(self, shown: np.ndarray) -> np.ndarray:
        """The expected DCG."""
        return self.chances(shown) @ (1 / np.log2(np.arange(shown.shape[-1]) + 2))

    def best(self, candidates: np.ndarray, length: int) -> np.ndarray:
        """The utility of each list's best choice and order."""
        orders = np.array(list(itertools.permutations(range(candidates.shape[1]), length)))
        return np.array([self.utility(items[orders]).max() for items in candidates])

    def by_quality(self, candidates: np.ndarray) -> np.ndarray:
        """The point-wise sort of one who knows each item's true quality."""
        chance_alone = self.chances(candidates[..., None])[..., 0]
        return np.take_along_axis(candidates, np.argsort(-chance_alone), 1)

    def log(self, lists: int, length: int, size: int, seed: int) -> pa.Table:
        """Lists that show `length` of `size` candidates."""
        rng = np.random.default_rng([1, seed])
        items = rng.random((lists, self.items)).argsort(1)[:, :size]
        position = np.tile(np.arange(size), lists)
        clicked = (rng.random(items.shape) < self.chances(items)).ravel()
        return pa.table(
            {
                "list": np.repeat(np.arange(lists), size),
                "position": pa.array(position + 1, mask=position >= length),
                "item": items.ravel(),
                "feedback": pa.array(clicked, mask=position >= length),
            }
        )
