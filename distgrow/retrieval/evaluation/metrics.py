"""Ranks of held-out items, and the metrics that follow from them."""

import numpy as np

from distgrow.data.histories import Histories
from distgrow.retrieval.top_k import TopK, chunks

CUTOFFS = (5, 10, 20)
MISS = CUTOFFS[-1] + 1  # every rank beyond the last cutoff


def ranks_in(items: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each target's rank in its list of `MISS` items, placed behind all that tie with it."""
    own = np.where((items == targets[:, None]) & np.isfinite(scores), scores, -np.inf).max(1, keepdims=True)
    return np.where(np.isfinite(own[:, 0]), (~(scores < own)).sum(1), MISS)


def model_ranks(ranker: TopK, histories: Histories, targets: np.ndarray, drop_seen: bool) -> np.ndarray:
    parts = chunks(histories, MISS)
    return np.concatenate([ranks_in(*ranker.rank(histories[c], MISS, drop_seen), targets[c]) for c in parts])


def gains(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's value for each held-out event."""
    worth = {"hr": np.ones(len(ranks)), "ndcg": 1 / np.log2(ranks + 1), "mrr": 1 / ranks}
    return {f"{name}@{k}": np.where(ranks <= k, gain, 0) for name, gain in worth.items() for k in CUTOFFS}


def means(ranks: np.ndarray) -> dict[str, float]:
    return {name: float(gain.mean()) for name, gain in gains(ranks).items()}


def intervals(ranks: np.ndarray, users: np.ndarray) -> dict[str, list[float]]:
    """Normal 95% intervals. One user's events are not independent, so the variance is taken over users."""
    result = {}
    for name, gain in gains(ranks).items():
        mean = float(gain.mean())
        margin = 1.96 * float(np.linalg.norm(np.bincount(users, gain - mean))) / len(gain)
        if mean in (0, 1):  # no spread to estimate from: the rule of three
            margin = 3 / len(np.unique(users))
        result[name] = [max(0.0, mean - margin), min(1.0, mean + margin)]
    return result
