"""Ranks of held-out items, and the metrics that follow from them."""

import numpy as np

from distgrow.data.confidence import margin_of_error
from distgrow.data.histories import Histories
from distgrow.retrieval.top_k import TopK, chunks

CUTOFFS = (5, 10, 20)
MISS = CUTOFFS[-1] + 1  # stands for every rank beyond the last cutoff
HEADLINE = "ndcg@10"  # the metric that picks a checkpoint, and decides on the rescorer


def ranks_in(items: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each target's rank, from 1, in its list [targets, length], or `MISS` if it has no finite score there.

    Ties and NaN count against the model: a target is placed behind every item that is not scored below it.
    """
    is_scored_target = (items == targets[:, None]) & np.isfinite(scores)
    target_scores = np.where(is_scored_target, scores, -np.inf).max(1, keepdims=True)
    is_behind = scores < target_scores
    return np.where(is_scored_target.any(1), (~is_behind).sum(1), MISS)


def model_ranks(top_k: TopK, histories: Histories, targets: np.ndarray, drop_seen: bool) -> np.ndarray:
    """Each target's rank in the whole catalog, up to `MISS`."""
    ranks = []
    for chunk in chunks(histories, MISS):
        items, scores = top_k.rank(histories[chunk], MISS, drop_seen)
        ranks.append(ranks_in(items, scores, targets[chunk]))
    return np.concatenate(ranks)


def gains(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's value for each held-out event."""
    uncut = {"hr": np.ones(len(ranks)), "ndcg": 1 / np.log2(ranks + 1), "mrr": 1 / ranks}
    result = {}
    for name, gain in uncut.items():
        for cutoff in CUTOFFS:
            result[f"{name}@{cutoff}"] = np.where(ranks <= cutoff, gain, 0)
    return result


def means(ranks: np.ndarray) -> dict[str, float]:
    return {name: float(gain.mean()) for name, gain in gains(ranks).items()}


def intervals(ranks: np.ndarray, users: np.ndarray) -> dict[str, list[float]]:
    """Each metric's 95% interval, as `[low, high]`. `users` has the user of each event."""
    result = {}
    for name, gain in gains(ranks).items():
        mean = float(gain.mean())
        margin = margin_of_error(gain, users)
        result[name] = [max(0.0, mean - margin), min(1.0, mean + margin)]
    return result
