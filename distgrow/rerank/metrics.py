"""An order's worth by logged feedback, which is taken to follow each item wherever it is put.

A candidate that was not shown counts as negative. A list with no positive has no best order, and is left out.
"""

import numpy as np

from distgrow.data.arrays import owners
from distgrow.rerank.lists import Lists

CUTOFFS = (1, 3, 5, 10)
HEADLINE = "ndcg@3"


def _positives(lists: Lists) -> np.ndarray:
    return np.bincount(owners(lists.shown), lists.labels[lists.shown_rows])


def gains(lists: Lists, order: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's value for each list that has a positive."""
    owner, position, hit, positives = (
        owners(lists.shown),
        lists.positions,
        lists.labels[order],
        _positives(lists),
    )

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values)[positives > 0]

    result = {}
    for k in CUTOFFS:
        discount = (position < k) / np.log2(position + 2)
        result[f"ndcg@{k}"] = total(hit * discount) / total((position < positives[owner]) * discount)
    running = np.cumsum(hit)
    so_far = running - (running - hit)[np.arange(len(hit)) - position]
    return result | {"map": total(hit * so_far / (position + 1)) / positives[positives > 0]}


def groups(lists: Lists) -> np.ndarray:
    """For each list that has a positive, a number shared by those of its user, or else of its query."""
    alone = -1 - np.arange(len(lists))
    code = next((named.code for named in lists.context.values()), alone)
    return np.unique(np.where(code >= 0, code, alone)[_positives(lists) > 0], return_inverse=True)[1]


def estimate(values: np.ndarray, group: np.ndarray) -> dict[str, float]:
    """The mean and its normal 95% interval. A group's lists are not independent, so groups are the sample."""
    mean, count = float(values.mean()) if len(values) else 0.0, len(np.unique(group))
    margin = 1.0
    if count > 1:
        spread = np.linalg.norm(np.bincount(group, values - mean)) * np.sqrt(count / (count - 1))
        margin = 1.96 * float(spread) / len(values)
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def report(lists: Lists, order: np.ndarray) -> dict[str, dict[str, dict[str, float]]]:
    """Every metric with its interval: of the order, of the starting order, and of their paired difference."""
    new, old, group = gains(lists, order), gains(lists, lists.shown_rows), groups(lists)
    parts = {"reranked": new, "start": old, "gain": {name: new[name] - old[name] for name in new}}
    return {part: {name: estimate(x, group) for name, x in values.items()} for part, values in parts.items()}
