"""Popularity and transition counts, from training events only. Each gives lists as `Ranker.rank` does."""

from collections.abc import Callable

import numpy as np

from distgrow.data.arrays import largest
from distgrow.data.histories import Histories
from distgrow.host_memory import large_array
from distgrow.jit.compiling import kernel
from distgrow.jit.softmax import Array, insert
from distgrow.rescoring.counting import REACH, Occurrences, in_parts, strength, tally

Ranking = Callable[[Histories, int, bool], tuple[Array, Array]]


def _empty(cases: Histories, k: int) -> tuple[Array, Array]:
    return np.full((len(cases), k), -1), np.full((len(cases), k), -np.inf, np.float32)


def popularity(counts: Array, most: int) -> Ranking:
    """No list's length and its history's together exceed `most`."""
    order, place = largest(counts, most), np.full(len(counts), -1, np.int32)
    place[order] = np.arange(len(order))

    def rank(cases: Histories, k: int, drop_seen: bool) -> tuple[Array, Array]:
        items, scores = _empty(cases, k)
        _first_unseen(order, place, cases.item, cases.start, cases.stop if drop_seen else cases.start, items)
        return items, np.where(items >= 0, counts[items], scores)

    return rank


def transitions(training: Histories, items: int, asked: Histories) -> Ranking:
    """b counts 1/k towards a's row when it comes k events after a, and half that before. Rows sum to one.

    A user's score is the sum of their last items' rows, each step back at half the weight. Only the rows
    that the histories `asked` need are counted.
    """
    needed = np.unique(
        Histories(asked.item, np.maximum(asked.start, asked.stop - REACH), asked.stop).events()
    )
    number = np.full(items, -1, np.int32)
    number[needed] = np.arange(len(needed))
    occurrences = Occurrences.of(training, number, 0, len(needed))
    most = np.minimum(items, 2 * REACH * np.diff(occurrences.first)).sum()  # pages never written cost nothing
    rows = np.zeros(len(needed) + 1, np.int64), large_array(most, np.int32), large_array(most, np.float32)
    _count(*occurrences, *occurrences.room(number[needed], items), *rows)
    del occurrences

    def rank(cases: Histories, k: int, drop_seen: bool) -> tuple[Array, Array]:
        lists = _empty(cases, k)
        given = *rows, number, cases.item, cases.start, cases.stop, drop_seen, *lists
        in_parts(lambda part: _rank(*given, part, np.zeros(items, np.float32)), np.arange(len(cases)))
        return lists

    return rank


@kernel
def _first_unseen(order: Array, place: Array, item: Array, start: Array, stop: Array, items: Array) -> None:
    met_in = np.full(len(order) + 1, -1, np.int32)
    for case in range(len(start)):
        for seen in item[start[case] : stop[case]]:
            met_in[place[seen]] = case
        found = 0
        for at, popular in enumerate(order):
            if met_in[at] != case:
                items[case, found], found = popular, found + 1
                if found == items.shape[1]:
                    break


@kernel
def _count(
    events: Array, places: Array, first: Array,
    slots: Array, met: Array, counts: Array, offsets: Array, columns: Array, weights: Array,
) -> None:  # fmt: skip
    for a in range(len(first) - 1):
        found = tally(events, places[first[a] : first[a + 1]], slots, met, counts)
        total, offsets[a + 1] = 0.0, offsets[a] + found
        for at in range(found):
            total += strength(counts, at)
        for at in range(found):
            columns[offsets[a] + at], weights[offsets[a] + at] = met[at], strength(counts, at) / total


@kernel
def _rank(
    offsets: Array, columns: Array, weights: Array, number: Array, item: Array, start: Array, stop: Array,
    drop_seen: bool, items: Array, scores: Array, cases: Array, sums: Array,
) -> None:  # fmt: skip
    for case in cases:
        recent, share = number[item[max(start[case], stop[case] - REACH) : stop[case]]][::-1], np.float32(1)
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
