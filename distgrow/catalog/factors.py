"""Item vectors from co-occurrence, for k-means to cluster."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import offsets_of, owners, ranges, stable_order
from distgrow.data.histories import Histories

WINDOW = 10
ROUNDS = 5


def cooccurrence_factors(histories: Histories, items: int, width: int, seed: int) -> np.ndarray:
    """Unit vectors [items, width] that lie close where items share windows of a history.

    Random vectors take a few steps of subspace iteration on the item → window → item walk. Stopping early
    keeps the small communities that a converged SVD of this width would smooth away.
    """
    events = histories.events()
    windows = -(-histories.lengths // WINDOW)
    number = ranges(np.zeros_like(windows), windows)
    starts = np.repeat(offsets_of(histories.lengths)[:-1], windows) + number * WINDOW
    window_of = owners(np.diff(starts, append=len(events)))
    by_window = _bags(events, starts)
    by_item = _bags(window_of[stable_order(events)], offsets_of(np.bincount(events, minlength=items))[:-1])
    vectors = F.normalize(torch.rand(items, width, generator=torch.Generator().manual_seed(seed)) - 0.5)
    for _ in range(ROUNDS):
        centres = F.embedding_bag(by_window[0], vectors, by_window[1], mode="sum")
        # An item's own vector is a trace, which is all that an item without events has.
        moved = F.embedding_bag(by_item[0], centres, by_item[1], mode="sum").add_(vectors, alpha=1e-3)
        del centres
        vectors = _whitened(moved)
    return vectors.numpy()


def _bags(members: np.ndarray, starts: np.ndarray) -> tuple[Tensor, Tensor]:
    kind = torch.int32 if len(members) < 2**31 else torch.int64
    return torch.from_numpy(members).to(kind), torch.from_numpy(starts).to(kind)


def _whitened(vectors: Tensor) -> Tensor:
    """Unit rows with equal variance in every direction, or the walk's slowest modes would take over."""
    vectors = F.normalize(vectors, out=vectors)
    sample = vectors[:: max(1, len(vectors) // 50_000)]
    variance, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    turned = vectors @ (axes * variance.clamp_min(1e-4 * float(variance[-1])).rsqrt())
    return F.normalize(turned, out=turned)
