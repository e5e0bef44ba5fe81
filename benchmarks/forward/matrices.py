"""Events as the sparse matrices that the peers without a network work on."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from benchmarks.forward.tasks import Task


def visits_back(events: pd.DataFrame, owner: str, task: Task) -> pd.Series:
    """How many visits its owner made after each event's."""
    if task.ties_in_order:
        return events.groupby(owner).cumcount(ascending=False)
    return events.groupby(owner)["timestamp"].rank(method="dense", ascending=False).astype(int) - 1


def summed(
    weights: ArrayLike, rows: ArrayLike, columns: ArrayLike, shape: tuple[int, int]
) -> sparse.csr_matrix:
    """The total weight of the events in each cell."""
    return sparse.csr_matrix((weights, (rows, columns)), shape=shape, dtype=np.float32)
