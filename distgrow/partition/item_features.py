"""What vectors that describe items add to the partition."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.distributed.communicator import Communicator

TRUST = 3.0  # events at which an item's co-occurrence counts as much as its description
_RIDGE = 0.05
_FITTED = 100_000  # items


def centred_features(vectors: np.ndarray, items: np.ndarray, centre: Tensor) -> Tensor:
    """Centred, since text embeddings share much of their direction. An item that has none gets zeros."""
    given = torch.from_numpy(vectors[items]).float()
    return F.normalize(given - centre) * given.any(1, keepdim=True)


def mean_feature(vectors: np.ndarray) -> Tensor:
    sample = torch.from_numpy(vectors[:: max(1, len(vectors) // _FITTED)].astype(np.float32))
    return sample.sum(0) / sample.any(1).sum().clamp_min(1)


class ContentBlend:
    """A ridge regression predicts co-occurrence vectors from descriptions. Rare items lean on it most."""

    def __init__(
        self,
        vectors: np.ndarray,
        counts: np.ndarray,
        items: np.ndarray,
        factors: np.ndarray,
        comm: Communicator,
    ) -> None:
        """Every worker calls this, and the first one's items are learned from."""
        self._vectors, self._counts, self._centre = vectors, counts, mean_feature(vectors)
        every = max(1, len(items) // _FITTED)
        weight = self._trust(items[::every]).sqrt()
        x, y = (
            centred_features(vectors, items[::every], self._centre) * weight,
            torch.from_numpy(factors[::every]) * weight,
        )
        square = x.T @ x
        square.diagonal().add_(_RIDGE * square.diagonal().mean() + 1)
        self._map = comm.all_gather(torch.linalg.solve(square, x.T @ y).contiguous())[0]

    def _trust(self, items: np.ndarray) -> Tensor:
        counts = torch.from_numpy(self._counts[items, None]).float()
        return counts / (counts + TRUST)

    def __call__(self, items: np.ndarray, factors: np.ndarray) -> np.ndarray:
        for at in range(0, len(items), 1 << 14):
            some, own = items[at : at + (1 << 14)], torch.from_numpy(factors[at : at + (1 << 14)])
            predicted = F.normalize(centred_features(self._vectors, some, self._centre) @ self._map)
            own.copy_(F.normalize(torch.lerp(predicted, own, self._trust(some).clamp_min(1e-3))))
        return factors
