"""Item vectors from co-occurrence, for k-means to cluster."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import offsets_of, owners, ranges, stable_order
from distgrow.data.histories import Histories

WINDOW = 10
ROUNDS = 8
_STRETCH = 4096  # rows, which stay in cache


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
    noise = np.random.default_rng(seed).integers(-128, 128, (items, width), np.int8)
    vectors = torch.from_numpy(noise).bfloat16().add_(0.5)  # the walk waits on memory, and bf16 halves that
    for _ in range(ROUNDS):
        centres = F.embedding_bag(by_window[0], vectors, by_window[1], mode="sum")
        # An item's own vector is a trace, which is all that an item without events has.
        vectors = F.embedding_bag(by_item[0], centres, by_item[1], mode="sum").add_(vectors, alpha=1e-3)
        del centres
        _whiten(vectors)
    return vectors.float().numpy()


def _bags(members: np.ndarray, starts: np.ndarray) -> tuple[Tensor, Tensor]:
    kind = torch.int32 if len(members) < 2**31 else torch.int64
    return torch.from_numpy(members).to(kind), torch.from_numpy(starts).to(kind)


def _whiten(vectors: Tensor) -> None:
    """To unit rows with equal variance in every direction, or the walk's slowest modes would take over."""
    sample = F.normalize(vectors[:: max(1, len(vectors) // 50_000)].float())
    variance, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    turn = axes * variance.clamp_min(1e-4 * float(variance[-1])).rsqrt()
    for stretch in vectors.split(_STRETCH):
        stretch.copy_(F.normalize(stretch.float() @ turn))
