"""An order for the top clusters in which any cut into shards gives them like shares of rows and of events."""

import numpy as np

_MIN_IMPROVEMENT = 0.999  # a move must shrink the squared gap to this share of itself


def balanced_order(loads: np.ndarray) -> np.ndarray:
    """A permutation of the clusters, given their `loads` [clusters, kinds], such as rows and events.

    The order's two halves have about equal loads of every kind, and so have the halves of each half.
    """
    shares = loads / np.maximum(loads.sum(0), 1e-300)
    return _order_by_bisection(shares)


def _order_by_bisection(shares: np.ndarray) -> np.ndarray:
    if len(shares) < 3:
        return np.arange(len(shares))
    side = _bisect(shares)
    left = np.flatnonzero(side > 0)
    right = np.flatnonzero(side < 0)
    if len(left) == 0 or len(right) == 0:  # nothing has any load
        return np.arange(len(shares))
    return np.concatenate([half[_order_by_bisection(shares[half])] for half in (left, right)])


def _bisect(shares: np.ndarray) -> np.ndarray:
    """A side, +1 or −1, for each cluster, so that the gap Σ side·shares [kinds] is small."""
    clusters, kinds = shares.shape
    side = np.ones(clusters)
    gap = np.zeros(kinds)

    # The largest clusters first, each to the side that narrows the gap.
    for cluster in np.argsort(-shares.max(1), kind="stable"):
        side[cluster] = -1 if gap @ shares[cluster] > 0 else 1
        gap += side[cluster] * shares[cluster]

    # Then move the one or two clusters that narrow it most, for as long as that helps.
    no_cluster = clusters  # the partner of a cluster that moves alone
    while True:
        gap_change = np.vstack([-2 * side[:, None] * shares, np.zeros(kinds)])  # [clusters + 1, kinds]
        squared_gaps = np.square(gap + gap_change[:, None] + gap_change).sum(2)  # after moving each pair
        np.fill_diagonal(squared_gaps, np.inf)
        improves = squared_gaps.min() < _MIN_IMPROVEMENT * (gap @ gap) - 1e-12
        if not improves:
            return side
        for moved in np.unravel_index(squared_gaps.argmin(), squared_gaps.shape):
            if moved != no_cluster:
                side[moved] *= -1
                gap = gap + gap_change[moved]
