"""What a forward process must give. A new one is a class in `OPERATIONS`, and a choice of the setting.

Candidates are numbered by their place in the logged list, so R₀ is always `layout.start`. A reverse step is
one or more independent *choices*, each among some *options*: tensors over them are [lists, choices, options].
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor

from distgrow.config import RerankSettings
from distgrow.rerank.layout import Layout
from distgrow.rerank.permutation import PermutationLevel
from distgrow.rerank.tokens import TokenLevel


class Operation(Protocol):
    """A forward process over arrangements, whose one step has the transition matrix Q."""

    def corrupt(self, layout: Layout, t: Tensor, keys: np.ndarray) -> Tensor:
        """A draw of R_t [lists, 1, candidates] for each list's t, which follows from the list's key."""

    def step(self, layout: Layout, noisy: Tensor) -> Tensor:
        """Q[r, R_t] for each option r."""

    def posterior(self, layout: Layout, noisy: Tensor, t: Tensor) -> Tensor:
        """q(R_{t−1} = r | R_t, R₀) for each option r; all zero for a choice that is padding."""

    def scores(self, layout: Layout, noisy: Tensor, affinity: Tensor) -> Tensor:
        """Each option's sum of `affinity` [lists, 1, positions, candidates], up to a constant."""

    def reach(self, layout: Layout) -> Tensor:
        """[lists] how many of the first candidates can come to be shown."""


OPERATIONS: dict[str, Callable[[RerankSettings], Operation]] = {
    "permutation": PermutationLevel,
    "token": TokenLevel,
}


def operation_of(settings: RerankSettings) -> Operation:
    return OPERATIONS[settings.operation](settings)
