"""Which items come near which, in four kinds: next, soon after, just before, and shortly before."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numba
import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.jit.compiling import HELPER, INLINE, kernel
from distgrow.jit.softmax import Array, insert
from distgrow.partition.tree import Tree

REACH = 5  # events over which a transition counts; one that is k events long counts 1/k
KINDS = 4
NEIGHBOURS = 32  # that the memory keeps for an item
CODE_SCALE = 20  # a count is kept in a byte, as this multiple of log(1 + count): to within 3%
LATE = 8  # last events of a user that count as late
T = TypeVar("T")


class Occurrences(NamedTuple):
    """Wanted item n is the events `places[first[n]:first[n + 1]]`.

    A place's low byte says how many events of its user come before it and after it, each up to 15.
    """

    events: Array
    places: Array
    first: Array

    @staticmethod
    def of(training: Histories, number: Array, low: int, high: int) -> "Occurrences":
        """Of the items whose `number` is in this range, numbered from `low`."""
        log, cursor = (
            (training.item, training.start, training.stop, number, low),
            np.zeros(high - low + 2, int),
        )
        _list(*log, cursor[2:], np.empty(0, np.int64))
        places = np.empty(np.cumsum(cursor, out=cursor)[-1], np.int64)
        if len(places):
            _list(*log, cursor[1:-1], places)
        return Occurrences(training.item, places, cursor[:-1])

    def room(self, wanted: Array, items: int) -> tuple[Array, Array, Array]:
        """For `tally`. Pages that are never written take no memory."""
        most = min(items, 2 * REACH * int((self.first[wanted + 1] - self.first[wanted]).max(initial=1)))
        return (
            np.empty((2 << most.bit_length(), 2), np.int32),
            np.empty(most, np.int32),
            np.empty((most, KINDS)),
        )


@kernel
def _list(
    item: Array, start: Array, stop: Array, number: Array, low: int, cursor: Array, places: Array
) -> None:
    """With no room for places, it only counts."""
    for user in range(len(start)):
        for place in range(start[user], stop[user]):
            n = number[item[place]] - low
            if 0 <= n < len(cursor):
                if len(places):
                    before, after = min(15, place - start[user]), min(15, stop[user] - 1 - place)
                    places[cursor[n]] = place << 8 | before << 4 | after
                cursor[n] += 1


def in_parts(work: Callable[[Array], T], everything: Array, parts: int = 16) -> list[T]:
    """Run a kernel that frees the GIL on stretches of an array, on as many threads as torch has."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, np.array_split(everything, parts)))


def strongest(occurrences: Occurrences, wanted: Array, tree: Tree) -> tuple[Array, ...]:
    """How many neighbours each wanted item keeps, their entries, and the item's late events.

    An entry is an item, over a byte for each kind.
    """

    def part(some: Array) -> tuple[Array, Array, Array]:
        most = np.minimum(NEIGHBOURS, 2 * REACH * (occurrences.first[some + 1] - occurrences.first[some]))
        sizes, entries = np.empty(len(some), np.int64), np.empty(most.sum(), np.int64)
        late, room = np.zeros(len(some), np.float32), occurrences.room(some, len(tree.row))
        _strongest(*occurrences, some, tree.row, tree.count, *room, sizes, entries, late)
        return sizes, entries[: sizes.sum()], late

    return tuple(map(np.concatenate, zip(*in_parts(part, wanted), strict=True)))


@numba.njit(**INLINE)
def strength(counts: Array, at: int) -> float:
    """What comes before counts half."""
    return counts[at, 0] + counts[at, 1] + (counts[at, 2] + counts[at, 3]) / 2


@numba.njit(**INLINE)
def slot_of(keys: Array, size: int, item: int) -> int:
    """Where an item is in a hash table whose size is a power of two, or would go."""
    slot = item * 0x9E3779B1 >> 12 & size - 1
    while keys[slot] >= 0 and keys[slot] != item:
        slot = slot + 1 & size - 1
    return slot


@numba.njit(**HELPER)
def tally(events: Array, places: Array, slots: Array, met: Array, counts: Array) -> int:
    """List the items `met` near these places, with their `counts`, and return how many there are."""
    found, size, keys = 0, 2, slots[:, 0]
    while size < min(len(slots), 4 * REACH * len(places)):
        size *= 2
    keys[:size] = -1
    for packed in places:
        place = packed >> 8
        for other in range(place - min(REACH, packed >> 4 & 15), place + min(REACH, packed & 15) + 1):
            if other != place:
                item, distance = np.int64(events[other]), abs(other - place)
                slot = slot_of(keys, size, item)
                if keys[slot] < 0:
                    keys[slot], slots[slot, 1], met[found], counts[found] = item, found, item, 0
                    found += 1
                counts[slots[slot, 1], 2 * (other < place) + (distance > 1)] += 1 / distance
    return found


@kernel
def _strongest(
    events: Array, places: Array, first: Array, wanted: Array, row: Array, count: Array,
    slots: Array, met: Array, counts: Array, sizes: Array, entries: Array, late: Array,
) -> None:  # fmt: skip
    scores, best, end = np.empty(NEIGHBOURS), np.zeros(NEIGHBOURS, np.int64), 0
    for number, a in enumerate(wanted):
        own = places[first[a] : first[a + 1]]
        for packed in own:
            late[number] += (packed & 15 < LATE) / (1 << (packed & 15))
        found = tally(events, own, slots, met, counts)
        scores[:] = -1
        for at in range(found):
            if found <= NEIGHBOURS:
                best[at] = at
            elif strength(counts, at) > scores[-1]:
                # Strengths are multiples of 1/120, so popularity only breaks ties.
                insert(scores, best, strength(counts, at) - 0.004 / max(1, count[row[met[at]]]), at)
        sizes[number] = min(found, NEIGHBOURS)
        for at in best[: sizes[number]]:
            entries[end] = np.int64(met[at]) << 32
            for kind in range(KINDS):
                if counts[at, kind]:
                    entries[end] |= min(255, round(CODE_SCALE * np.log1p(counts[at, kind]))) << 8 * kind
            end += 1
