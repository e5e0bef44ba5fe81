"""What a reranker needs of the recommender before it."""

from typing import Protocol

import numpy as np
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.data.ids import IdIndex
from distgrow.data.prepared import Prepared
from distgrow.storage.run_folder import RunFolder


class FirstStage(Protocol):
    """A trained recommender."""

    step: int  # of its checkpoint
    items: IdIndex  # from an item's id to the number that its methods take

    @property
    def run(self) -> RunFolder: ...

    @property
    def data(self) -> Prepared: ...

    def embed(self, items: np.ndarray) -> Tensor:
        """[items, dim]: what its encoder reads for these items."""

    def scores(self, histories: Histories, items: np.ndarray) -> np.ndarray:
        """[users, n] the log probability of each of `items` [users, n], where −1 is an unknown item."""
