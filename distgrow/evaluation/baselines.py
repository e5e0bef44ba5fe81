"""Popularity and transition counts, from training events only. Each gives lists as `Ranker.rank` does."""

from collections.abc import Callable

import numba
import numpy as np

from distgrow.catalog.kernels.vectors import KERNEL, Array, insert
from distgrow.data.histories import Histories
from distgrow.memory.counting import REACH, Occurrences, in_parts, room, strength, tally

Ranking = Callable[[Histories, int, bool], tuple[Array, Array]]


def _empty(cases: Histories, k: int) -> tuple[Array, Array]:
    return np.full((len(cases), k), -1), np.full((len(cases), k), -np.inf, np.float32)


def popularity(counts: Array) -> Ranking:
    order = np.argsort(-counts, kind="stable")

    def rank(cases: Histories, k: int, drop_seen: bool) -> tuple[Array, Array]:
        items, scores = _empty(cases, k)
        _first_unseen(order, cases.item, cases.start, cases.stop if drop_seen else cases.start, items)
        return items, np.where(items >= 0, counts[items], scores)

    return rank


def transitions(training: Histories, items: int, asked: Histories) -> Ranking:
    """b counts 1/k towards a's row when it comes k events after a, and half that before. Rows sum to one.

    A user's score is the sum of their last items' rows, each step back at half the weight. Only the rows
    that the histories `asked` need are counted.
    """
    occurrences, needed = Occurrences.of(training, items), np.zeros(items, bool)
    needed[Histories(asked.item, np.maximum(asked.start, asked.stop - REACH), asked.stop).events()] = True
    most = 2 * REACH * np.diff(occurrences.first)[needed].sum()  # pages never written take no memory
    rows = np.zeros(items + 1, np.int64), np.empty(most, np.int32), np.empty(most, np.float32)
    _count(*occurrences, needed, *room(items), *rows)

    def rank(cases: Histories, k: int, drop_seen: bool) -> tuple[Array, Array]:
        lists = _empty(cases, k)
        given = *rows, cases.item, cases.start, cases.stop, drop_seen, *lists
        in_parts(lambda part: _rank(*given, part, np.zeros(items, np.float32)), np.arange(len(cases)))
        return lists

    return rank


@numba.njit(**KERNEL)
def _first_unseen(order: Array, item: Array, start: Array, stop: Array, items: Array) -> None:
    met_in = np.full(len(order), -1, np.int32)
    for case in range(len(start)):
        for seen in item[start[case] : stop[case]]:
            met_in[seen] = case
        found = 0
        for popular in order:
            if met_in[popular] != case:
                items[case, found], found = popular, found + 1
                if found == items.shape[1]:
                    break


@numba.njit(**KERNEL)
def _count(
    events: Array, user: Array, places: Array, first: Array, needed: Array,
    slots: Array, met: Array, counts: Array, offsets: Array, columns: Array, weights: Array,
) -> None:  # fmt: skip
    for a in range(len(needed)):
        found = tally(events, user, places[first[a] : first[a + needed[a]]], slots, met, counts)
        total, offsets[a + 1] = 0.0, offsets[a] + found
        for at in range(found):
            total += strength(counts, at)
        for at in range(found):
            columns[offsets[a] + at], weights[offsets[a] + at] = met[at], strength(counts, at) / total


@numba.njit(nogil=True, **KERNEL)
def _rank(
    offsets: Array, columns: Array, weights: Array, item: Array, start: Array, stop: Array,
    drop_seen: bool, items: Array, scores: Array, cases: Array, sums: Array,
) -> None:  # fmt: skip
    for case in cases:
        recent, share = item[max(start[case], stop[case] - REACH) : stop[case]][::-1], np.float32(1)
        for a in recent:
            for slot in range(offsets[a], offsets[a + 1]):
                sums[columns[slot]] += weights[slot] * share
            share *= np.float32(0.5)
        for seen in item[start[case] : stop[case] if drop_seen else start[case]]:
            sums[seen] = 0
        best, best_items = scores[case], items[case]
        for a in recent:
            for b in columns[offsets[a] : offsets[a + 1]]:
                if sums[b] > 0 and sums[b] >= best[-1]:
                    insert(best, best_items, sums[b], np.int64(b))
                sums[b] = 0
