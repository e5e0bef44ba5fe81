"""The rules that rank by what all users did: popularity, and transition counts.

Both learn from the training events only, and list no item that has none.
"""

import numpy as np

from distgrow.data.arrays import largest
from distgrow.data.histories import Histories
from distgrow.host_memory import large_array
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import kernel
from distgrow.jit.top_list import insert
from distgrow.rescoring.counting import REACH, Occurrences, map_in_threads, strength, tally
from distgrow.retrieval.evaluation.metrics import Ranking


def popularity(counts: np.ndarray, most: int) -> Ranking:
    """Rank items by their `counts`. No list's length and its history's together may exceed `most`."""
    popular_items = largest(counts, most)
    popular_items = popular_items[counts[popular_items] > 0]
    place_of = np.full(len(counts), -1, np.int32)
    place_of[popular_items] = np.arange(len(popular_items))

    def rank(histories: Histories, k: int, drop_seen: bool) -> tuple[IntArray, FloatArray]:
        items, no_scores = _empty_lists(histories, k)
        seen_stop = histories.stop if drop_seen else histories.start
        _first_unseen(popular_items, place_of, histories.item, histories.start, seen_stop, items)
        return items, np.where(items >= 0, counts[items], no_scores)

    return rank


def without_ties(ranking: Ranking) -> Ranking:
    """The same lists, scored by their order. Ties would count against a rule that does break them."""
    return lambda histories, k, drop_seen: scored_by_place(ranking(histories, k, drop_seen)[0])


def scored_by_place(items: IntArray) -> tuple[IntArray, FloatArray]:
    return items, np.where(items >= 0, -np.arange(items.shape[1]), -np.inf)


def transitions(training: Histories, catalog_size: int, asked: Histories) -> Ranking:
    """Rank items by a sparse matrix of transitions. Only the rows that the `asked` histories need are made.

    Item b counts 1/k in item a's row when it comes k events after a, and half that when it comes before. Rows
    sum to one. A user's scores are the sum of their last items' rows, each step back at half the weight.
    With baskets, k counts visits, and two items of one basket count half for each other.
    """
    needed_items = np.unique(asked.tail(REACH).events())
    row_of = np.full(catalog_size, -1, np.int32)
    row_of[needed_items] = np.arange(len(needed_items))
    matrix = _count_matrix(training, row_of, len(needed_items))

    def rank(histories: Histories, k: int, drop_seen: bool) -> tuple[IntArray, FloatArray]:
        items, scores = _empty_lists(histories, k)
        log = (histories.item, histories.start, histories.stop)

        def rank_users(users: IntArray) -> None:
            sums = np.zeros(catalog_size, np.float32)
            _rank_by_transitions(*matrix, row_of, *log, drop_seen, items, scores, users, sums)

        map_in_threads(rank_users, np.arange(len(histories)))
        return items, scores

    return rank


def _empty_lists(histories: Histories, k: int) -> tuple[IntArray, FloatArray]:
    shape = (len(histories), k)
    return np.full(shape, -1), np.full(shape, -np.inf, np.float32)


def _count_matrix(training: Histories, row_of: IntArray, rows: int) -> tuple[IntArray, IntArray, FloatArray]:
    """The matrix in compressed sparse rows: `offsets`, `columns` and `weights`."""
    catalog_size = len(row_of)
    every_row = np.arange(rows)
    occurrences = Occurrences.of(training, row_of, 0, rows)
    # Pages that are never written take no memory, so a loose bound does.
    most_entries = np.minimum(catalog_size, occurrences.most_neighbours(every_row)).sum()
    offsets = np.zeros(rows + 1, np.int64)
    columns = large_array(most_entries, np.int32)
    weights = large_array(most_entries, np.float32)
    _fill_matrix(*occurrences, *occurrences.buffers(every_row, catalog_size), offsets, columns, weights)
    return offsets, columns, weights


@kernel
def _first_unseen(
    popular_items: IntArray,
    place_of: IntArray,
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    items: IntArray,
) -> None:
    """Fill each user's row of `items` with the most popular items that are not among their events."""
    # The last user to have seen each popular item. The extra place takes all other items, whose place is −1.
    seen_by = np.full(len(popular_items) + 1, -1, np.int32)
    for user in range(len(start)):
        for item in events[start[user] : stop[user]]:
            seen_by[place_of[item]] = user
        found = 0
        for place, item in enumerate(popular_items):
            if seen_by[place] != user:
                items[user, found] = item
                found += 1
                if found == items.shape[1]:
                    break


@kernel
def _fill_matrix(
    events: IntArray,
    places: IntArray,
    place_offsets: IntArray,
    slots: IntArray,
    neighbours: IntArray,
    counts: np.ndarray,
    offsets: IntArray,
    columns: IntArray,
    weights: FloatArray,
) -> None:
    for row in range(len(place_offsets) - 1):
        found = tally(events, places[place_offsets[row] : place_offsets[row + 1]], slots, neighbours, counts)
        offsets[row + 1] = offsets[row] + found
        total = 0.0
        for neighbour in range(found):
            total += strength(counts, neighbour)
        for neighbour in range(found):
            columns[offsets[row] + neighbour] = neighbours[neighbour]
            weights[offsets[row] + neighbour] = strength(counts, neighbour) / total


@kernel
def _rank_by_transitions(
    offsets: IntArray,
    columns: IntArray,
    weights: FloatArray,
    row_of: IntArray,
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    drop_seen: bool,
    items: IntArray,
    scores: FloatArray,
    users: IntArray,
    sums: FloatArray,
) -> None:
    """Fill these users' rows of `items` and `scores`. `sums` [catalog] is all zeros before and after."""
    for user in users:
        history = events[start[user] : stop[user]]
        recent_rows = row_of[history[-REACH:]][::-1]
        recency = np.float32(1)
        for row in recent_rows:
            for entry in range(offsets[row], offsets[row + 1]):
                sums[columns[entry]] += weights[entry] * recency
            recency *= np.float32(0.5)
        if drop_seen:
            for item in history:
                sums[item] = 0

        best_scores = scores[user]
        best_items = items[user]
        for row in recent_rows:
            for item in columns[offsets[row] : offsets[row + 1]]:
                if sums[item] > 0 and sums[item] >= best_scores[-1]:
                    insert(best_scores, best_items, sums[item], np.int64(item))
                sums[item] = 0
