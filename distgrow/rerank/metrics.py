"""An order's worth by logged feedback, which is taken to follow each item wherever it is put.

A candidate that was not shown counts as negative. A list with no positive has no best order, and is left out.
"""

from typing import TypedDict

import numpy as np

from distgrow.data.arrays import owners
from distgrow.data.confidence import margin_of_error
from distgrow.rerank.lists import Lists

CUTOFFS = (1, 3, 5, 10)
HEADLINE = "ndcg@3"


class Estimate(TypedDict):
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float


class Report(TypedDict):
    """Every metric, by name, of an order and of the starting order."""

    reranked: dict[str, Estimate]
    start: dict[str, Estimate]
    gain: dict[str, Estimate]  # the paired difference


def report(lists: Lists, order: np.ndarray) -> Report:
    reranked = gains(lists, order)
    start = gains(lists, lists.shown_rows)
    group = groups(lists)
    return Report(
        reranked={name: estimate(values, group) for name, values in reranked.items()},
        start={name: estimate(values, group) for name, values in start.items()},
        gain={name: estimate(reranked[name] - start[name], group) for name in reranked},
    )


def gains(lists: Lists, order: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's value for each list that has a positive."""
    list_number = owners(lists.shown)
    position = lists.positions
    is_hit = lists.labels[order]
    positives = _positives(lists)

    def sum_by_list(values: np.ndarray) -> np.ndarray:
        return np.bincount(list_number, values)[positives > 0]

    result = {}
    is_ideal_hit = position < positives[list_number]
    for cutoff in CUTOFFS:
        discount = np.where(position < cutoff, 1 / np.log2(position + 2), 0)
        result[f"ndcg@{cutoff}"] = sum_by_list(is_hit * discount) / sum_by_list(is_ideal_hit * discount)

    running_hits = np.cumsum(is_hit)
    list_start = np.arange(len(order)) - position
    hits_of_earlier_lists = (running_hits - is_hit)[list_start]
    precision = (running_hits - hits_of_earlier_lists) / (position + 1)
    result["map"] = sum_by_list(is_hit * precision) / positives[positives > 0]
    return result


def groups(lists: Lists) -> np.ndarray:
    """For each list that has a positive, a number shared by the lists of its user, or else of its query."""
    group = -1 - np.arange(len(lists))  # a list with neither is a group of its own
    coded = lists.context.get("user", lists.context.get("query"))
    if coded is not None:
        group = np.where(coded.code >= 0, coded.code, group)
    return np.unique(group[_positives(lists) > 0], return_inverse=True)[1]


def estimate(values: np.ndarray, group: np.ndarray) -> Estimate:
    mean = float(values.mean()) if len(values) else 0.0
    margin = margin_of_error(values, group)
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def _positives(lists: Lists) -> np.ndarray:
    """[lists] how many of its shown items each list has positive feedback on."""
    return np.bincount(owners(lists.shown), lists.labels[lists.shown_rows])
