"""An order for the top clusters in which equal stretches hold equal shares of both rows and events."""

import numpy as np


def balanced_order(loads: np.ndarray) -> np.ndarray:
    """`loads` is [clusters, kinds]. The order halves all kinds, and each half's order halves that again."""
    return _ordered(loads / np.maximum(loads.sum(0), 1e-300))


def _ordered(shares: np.ndarray) -> np.ndarray:
    if len(shares) < 3:
        return np.arange(len(shares))
    side, gap = np.ones(len(shares)), np.zeros(shares.shape[1])
    for n in np.argsort(-shares.max(1), kind="stable"):
        side[n] = -1 if gap @ shares[n] > 0 else 1
        gap += side[n] * shares[n]
    while True:  # move the one or two clusters that close the gap most
        change = np.vstack([-2 * side[:, None] * shares, 0 * gap])
        after = np.square(gap + change[:, None] + change).sum(2)
        np.fill_diagonal(after, np.inf)
        if not after.min() < 0.999 * (gap @ gap) - 1e-12:
            break
        for n in np.unravel_index(after.argmin(), after.shape):
            side[n : n + 1] *= -1
            gap = gap + change[n]
    if abs(side.sum()) == len(side):  # nothing has any load
        return np.arange(len(shares))
    return np.concatenate(
        [half[_ordered(shares[half])] for half in map(np.flatnonzero, (side > 0, side < 0))]
    )
