"""Popularity and transition counts, from training events only, ranked by the same rules as the model."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from distgrow.data.arrays import offsets_of, owners, stable_order
from distgrow.data.histories import Histories
from distgrow.evaluation.metrics import MISS

REACH = 5  # events over which a transition counts, and last items by which a user is scored
Array = np.ndarray


def popularity_ranks(
    training: Histories, items: int, cases: Histories, targets: Array, drop_seen: bool
) -> Array:
    counts = np.bincount(training.events(), minlength=items)
    ranks = items - np.searchsorted(np.sort(counts), counts[targets])
    if drop_seen:
        _pass_seen(counts, cases.item, cases.start, cases.stop, targets, ranks)
    return np.minimum(ranks, MISS)


def transition_ranks(
    training: Histories, items: int, cases: Histories, targets: Array, drop_seen: bool
) -> Array:
    """b counts 1/k towards a's row when it comes k events after a, and half that before. Rows sum to one.

    A user's score is the sum of their last items' rows, each step back at half the weight.
    """
    events = training.events()
    needed = np.zeros(items, bool)
    needed[Histories(cases.item, np.maximum(cases.start, cases.stop - REACH), cases.stop).events()] = True
    places, first = stable_order(events), offsets_of(np.bincount(events, minlength=items))
    most = 2 * REACH * np.diff(first)[needed].sum()  # pages that are never written take no memory
    rows = np.zeros(items + 1, np.int64), np.empty(most, np.int32), np.empty(most, np.float32)
    _count(events, owners(training.lengths), places, first, needed, np.zeros(items), *rows)

    def ranked(part: Array) -> Array:
        ranks, scores = np.full(len(part), MISS), np.zeros(items, np.float32)
        _rank(*rows, cases.item, cases.start[part], cases.stop[part], targets[part], drop_seen, scores, ranks)
        return ranks

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.concatenate(list(pool.map(ranked, np.array_split(np.arange(len(targets)), 64))))


@numba.njit(cache=True)
def _pass_seen(counts: Array, item: Array, start: Array, stop: Array, targets: Array, ranks: Array) -> None:
    met_in = np.full(len(counts), -1)
    for case, target in enumerate(targets):
        for seen in item[start[case] : stop[case]]:
            ranks[case] -= met_in[seen] != case and counts[seen] >= counts[target]
            met_in[seen] = case
        if met_in[target] == case:
            ranks[case] = MISS


@numba.njit(cache=True)
def _count(
    events: Array, user: Array, places: Array, first: Array, needed: Array, sums: Array,
    offsets: Array, columns: Array, weights: Array,
) -> None:  # fmt: skip
    """Fill in the needed rows, compressed. `sums` is room for one row, and is zero between rows."""
    end = 0
    for a in range(len(needed)):
        total = 0.0
        for place in places[first[a] : first[a + 1] if needed[a] else first[a]]:
            for other in range(max(0, place - REACH), min(len(events), place + REACH + 1)):
                if other != place and user[other] == user[place]:
                    if not sums[events[other]]:
                        columns[end], end = events[other], end + 1
                    weight = 1 / (other - place) if other > place else 0.5 / (place - other)
                    sums[events[other]] += weight
                    total += weight
        for slot in range(offsets[a], end):
            weights[slot], sums[columns[slot]] = sums[columns[slot]] / total, 0
        offsets[a + 1] = end


@numba.njit(cache=True, nogil=True)
def _rank(
    offsets: Array, columns: Array, weights: Array, item: Array, start: Array, stop: Array, targets: Array,
    drop_seen: bool, scores: Array, ranks: Array,
) -> None:  # fmt: skip
    for case, target in enumerate(targets):
        recent, share = item[max(start[case], stop[case] - REACH) : stop[case]][::-1], np.float32(1)
        for a in recent:
            for slot in range(offsets[a], offsets[a + 1]):
                scores[columns[slot]] += weights[slot] * share
            share *= np.float32(0.5)
        for seen in item[start[case] : stop[case] if drop_seen else start[case]]:
            scores[seen] = 0
        own, rank = scores[target], 0
        for a in recent:
            for b in columns[offsets[a] : offsets[a + 1]]:
                rank += scores[b] >= own
                scores[b] = 0
        if own > 0:
            ranks[case] = min(rank, MISS)
