"""What the user's own vectors for items, such as text embeddings, add to the partition.

`features` is [items, feature width], with a row of zeros for an item that has none.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import chunk_slices
from distgrow.distributed.communicator import Communicator

_EVENTS_AT_PARITY = 3.0  # with this many, an item's co-occurrence counts as much as its features
_MIN_TRUST = 1e-3  # so that an item with neither events nor features keeps its random vector
_RIDGE = 0.05
_SAMPLE_ITEMS = 100_000
_CHUNK_ITEMS = 1 << 14


def mean_feature(features: np.ndarray) -> Tensor:
    """[feature width] the mean over a sample of the items that have features."""
    stride = max(1, len(features) // _SAMPLE_ITEMS)
    sample = torch.from_numpy(features[::stride].astype(np.float32))
    return sample.sum(0) / sample.any(1).sum().clamp_min(1)


def centred_features(features: np.ndarray, items: np.ndarray, mean: Tensor) -> Tensor:
    """Some items' features less the mean, as unit vectors. An item that has none gets zeros.

    Text embeddings share much of their direction, which says nothing about any one item.
    """
    raw = torch.from_numpy(features[items]).float()
    has_features = raw.any(1, keepdim=True)
    return F.normalize(raw - mean) * has_features


class ContentBlend:
    """A ridge regression from items' features to their co-occurrence vectors, which rare items lean on."""

    def __init__(
        self,
        features: np.ndarray,
        counts: np.ndarray,
        items: np.ndarray,
        vectors: np.ndarray,
        comm: Communicator,
    ) -> None:
        """Fit it to some `items` [n] and their co-occurrence `vectors` [n, width].

        `counts` has every item's number of events. Every worker calls this, and all take rank 0's fit.
        """
        self._features = features
        self._counts = counts
        self._mean = mean_feature(features)
        stride = max(1, len(items) // _SAMPLE_ITEMS)
        sample = items[::stride]
        sqrt_weights = self._trust(sample).sqrt()
        x = centred_features(features, sample, self._mean) * sqrt_weights
        y = torch.from_numpy(vectors[::stride]) * sqrt_weights
        gram = x.T @ x
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1)
        coefficients = torch.linalg.solve(gram, x.T @ y).contiguous()  # [feature width, width]
        self._coefficients = comm.all_gather(coefficients)[0]

    def _trust(self, items: np.ndarray) -> Tensor:
        """[n, 1] the weight of each item's own co-occurrence vector, from 0 to 1."""
        counts = torch.from_numpy(self._counts[items, None]).float()
        return counts / (counts + _EVENTS_AT_PARITY)

    def apply_(self, items: np.ndarray, vectors: np.ndarray) -> None:
        """Move the items' unit vectors [n, width] towards what their features predict, in place."""
        for chunk in chunk_slices(len(items), _CHUNK_ITEMS):
            observed = torch.from_numpy(vectors[chunk])
            features = centred_features(self._features, items[chunk], self._mean)
            predicted = F.normalize(features @ self._coefficients)
            trust = self._trust(items[chunk]).clamp_min(_MIN_TRUST)
            observed.copy_(F.normalize(torch.lerp(predicted, observed, trust)))
