"""Which items come near which, in four kinds: next, soon after, just before, and shortly before."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numba
import numpy as np
import torch

from distgrow.catalog.kernels.vectors import HELPER, INLINE, KERNEL, Array, insert
from distgrow.data.arrays import offsets_of, owners, stable_order
from distgrow.data.histories import Histories

REACH = 5  # events over which a transition counts; one that is k events long counts 1/k
KINDS = 4
NEIGHBOURS = 32  # that the memory keeps for an item
CODE_SCALE = 20  # a count is kept in a byte, as this multiple of log(1 + count): to within 3%
T = TypeVar("T")


class Occurrences(NamedTuple):
    """Item a is the events `places[first[a]:first[a + 1]]`."""

    events: Array
    user: Array
    places: Array
    first: Array

    @staticmethod
    def of(training: Histories, items: int) -> "Occurrences":
        events = training.events()
        first = offsets_of(np.bincount(events, minlength=items))
        return Occurrences(events, owners(training.lengths), stable_order(events), first)


def in_parts(work: Callable[[Array], T], everything: Array, parts: int = 16) -> list[T]:
    """Run a kernel that frees the GIL on stretches of an array, on as many threads as torch has."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, np.array_split(everything, parts)))


def strongest(occurrences: Occurrences, wanted: Array) -> tuple[Array, Array]:
    """How many neighbours each wanted item keeps, and their entries: an item, over a byte for each kind."""

    def part(items: Array) -> tuple[Array, Array]:
        most = np.minimum(NEIGHBOURS, 2 * REACH * (occurrences.first[items + 1] - occurrences.first[items]))
        sizes, entries = np.empty(len(items), np.int64), np.empty(most.sum(), np.int64)
        _strongest(*occurrences, items, *room(len(occurrences.first) - 1), sizes, entries)
        return sizes, entries[: sizes.sum()]

    sizes, entries = zip(*in_parts(part, wanted), strict=True)
    return np.concatenate(sizes), np.concatenate(entries)


def room(items: int) -> tuple[Array, Array, Array]:
    """For `tally`. Pages that are never written take no memory."""
    return np.zeros(items, np.int32), np.empty(items, np.int32), np.empty((items, KINDS), np.float64)


@numba.njit(**INLINE)
def strength(counts: Array, at: int) -> float:
    """What comes before counts half."""
    return counts[at, 0] + counts[at, 1] + (counts[at, 2] + counts[at, 3]) / 2


@numba.njit(**HELPER)
def tally(events: Array, user: Array, places: Array, slots: Array, met: Array, counts: Array) -> int:
    """List the items `met` near these places, with their `counts`, and return how many there are."""
    found = 0
    for place in places:
        for other in range(max(0, place - REACH), min(len(events), place + REACH + 1)):
            if other != place and user[other] == user[place]:
                item, distance = events[other], abs(other - place)
                if not slots[item]:
                    met[found], counts[found] = item, 0
                    slots[item] = found = found + 1
                counts[slots[item] - 1, 2 * (other < place) + (distance > 1)] += 1 / distance
    for at in range(found):
        slots[met[at]] = 0
    return found


@numba.njit(nogil=True, **KERNEL)
def _strongest(
    events: Array, user: Array, places: Array, first: Array, items: Array,
    slots: Array, met: Array, counts: Array, sizes: Array, entries: Array,
) -> None:  # fmt: skip
    scores, best, end = np.empty(NEIGHBOURS), np.zeros(NEIGHBOURS, np.int64), 0
    for number, a in enumerate(items):
        found = tally(events, user, places[first[a] : first[a + 1]], slots, met, counts)
        scores[:] = -1
        for at in range(found):
            # Strengths are multiples of 1/120, so popularity only breaks ties.
            insert(scores, best, strength(counts, at) - 0.004 / (first[met[at] + 1] - first[met[at]]), at)
        sizes[number] = min(found, NEIGHBOURS)
        for at in best[: sizes[number]]:
            entries[end] = np.int64(met[at]) << 32
            for kind in range(KINDS):
                entries[end] |= min(255, round(CODE_SCALE * np.log1p(counts[at, kind]))) << 8 * kind
            end += 1
