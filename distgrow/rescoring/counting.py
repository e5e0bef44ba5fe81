"""Count which items occur near which in users' histories.

Two events of one user that are k ≤ `REACH` events apart count 1/k for each other's item. An item keeps each
of its strongest neighbours as an *entry*: an int64 with the neighbour in its upper half, and in its lower
half one byte for each kind of count.

With baskets, k is the number of visits between the two events. Items of one basket count 1 for each other, as
`SHORTLY_BEFORE`. Counts may also fade with the age of their events.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numba
import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import HELPER, INLINE, kernel
from distgrow.jit.top_list import insert
from distgrow.partition.tree import Tree
from distgrow.rescoring.recipe import Decay

REACH = 5  # events
NEIGHBOURS = 32  # that an item keeps
CODE_SCALE = 20  # a count is kept in a byte, as this multiple of log(1 + count): to within 3%
LATE_EVENTS = 8  # a user's last events, which count towards an item's `late`

# The kinds of count, by where the neighbour lies.
NEXT = 0
SOON_AFTER = 1
JUST_BEFORE = 2
SHORTLY_BEFORE = 3
KINDS = 4

_FOUR_BITS = 15
_TIES_SHIFT = 8
_TIES_BITS = 2 * REACH
_AGE_SHIFT = _TIES_SHIFT + _TIES_BITS
_EVENT_SHIFT = _AGE_SHIFT + 8
_AGE_SCALE = 32  # an age is kept in a byte, as this multiple of the half-lives. Older events do not count
_WEIGHT_OF_AGE = 0.5 ** (np.arange(256) / _AGE_SCALE)
_THREAD_TASKS = 16

T = TypeVar("T")


class Occurrences(NamedTuple):
    """An inverted index of a log: item number n occurs at `places[offsets[n]:offsets[n + 1]]`.

    A place has these bit fields, from the highest down:

        event    its index
        age      8 bits; see `_AGE_SCALE`
        ties     10 bits: which of the events from 4 before it to 5 after it are in their predecessor's basket
        before   4 bits: how many events of its user come before it, up to 15
        after    4 bits: and after it
    """

    events: IntArray  # [events] the item of each
    places: IntArray
    offsets: IntArray

    @staticmethod
    def of(
        training: Histories, number_of: IntArray, low: int, high: int, decay: Decay | None = None
    ) -> "Occurrences":
        """Index the items with `low <= number_of[item] < high`, under their number less `low`."""
        schema = training.schema
        time = np.empty(0) if training.time is None else training.time
        now = 0.0
        age_per_tick = 0.0
        if decay is not None and schema.seconds_per_tick is not None:
            now = decay.now / schema.seconds_per_tick
            age_per_tick = _AGE_SCALE * schema.seconds_per_tick / decay.half_life
        log = (training.item, training.start, training.stop, time, schema.baskets, now, age_per_tick)

        # A counting sort in one array. Item n's count goes to [n + 2], so that after the running sum its
        # start is at [n + 1]. Writing its places moves that on to its end, which is the next item's start.
        cursors = np.zeros(high - low + 2, np.int64)
        _index_events(*log, number_of, low, cursors[2:], np.empty(0, np.int64))
        np.cumsum(cursors, out=cursors)
        places = np.empty(cursors[-1], np.int64)
        if len(places):
            _index_events(*log, number_of, low, cursors[1:-1], places)
        return Occurrences(training.item, places, cursors[:-1])

    def most_neighbours(self, numbers: IntArray) -> IntArray:
        """An upper bound on each of these items' distinct neighbours."""
        return 2 * REACH * (self.offsets[numbers + 1] - self.offsets[numbers])

    def buffers(self, numbers: IntArray, catalog_size: int) -> tuple[IntArray, IntArray, np.ndarray]:
        """`slots`, `neighbours` and `counts` for `tally`, large enough for any one of these items."""
        most = min(catalog_size, int(self.most_neighbours(numbers).max(initial=2 * REACH)))
        # Pages that are never written take no memory.
        slots = np.empty((2 << most.bit_length(), 2), np.int32)
        neighbours = np.empty(most, np.int32)
        counts = np.empty((most, KINDS))
        return slots, neighbours, counts


class Neighbours(NamedTuple):
    """The strongest neighbours of some items."""

    sizes: IntArray  # [items] how many each keeps
    entries: IntArray  # [sum of sizes]
    late: FloatArray  # [items] an item's events, each halved for every later event of its user


def strongest(occurrences: Occurrences, numbers: IntArray, tree: Tree) -> Neighbours:
    """Count the neighbours of the items with these numbers in `occurrences`, and keep the strongest."""

    def count_chunk(chunk: IntArray) -> Neighbours:
        most_entries = np.minimum(NEIGHBOURS, occurrences.most_neighbours(chunk)).sum()
        sizes = np.empty(len(chunk), np.int64)
        entries = np.empty(most_entries, np.int64)
        late = np.zeros(len(chunk), np.float32)
        buffers = occurrences.buffers(chunk, len(tree.row))
        _keep_strongest(*occurrences, chunk, tree.row, tree.count, *buffers, sizes, entries, late)
        return Neighbours(sizes, entries[: sizes.sum()], late)

    chunks = map_in_threads(count_chunk, numbers)
    return Neighbours(
        sizes=np.concatenate([chunk.sizes for chunk in chunks]),
        entries=np.concatenate([chunk.entries for chunk in chunks]),
        late=np.concatenate([chunk.late for chunk in chunks]),
    )


def map_in_threads(work: Callable[[IntArray], T], values: IntArray) -> list[T]:
    """Run a kernel that frees the GIL on chunks of an array, on as many threads as torch has."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, np.array_split(values, _THREAD_TASKS)))


@kernel
def _index_events(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    time: np.ndarray,
    baskets: bool,
    now: float,
    age_per_tick: float,
    number_of: IntArray,
    low: int,
    cursors: IntArray,
    places: IntArray,
) -> None:
    """Advance each item's cursor once for each of its events. Unless `places` is empty, write them there."""
    for user in range(len(start)):
        for event in range(start[user], stop[user]):
            age = 0.0
            if age_per_tick:
                age = (now - time[event]) * age_per_tick
                if not -1 < age < 256:
                    continue
            number = number_of[events[event]] - low
            if 0 <= number < len(cursors):
                if len(places):
                    before = min(_FOUR_BITS, event - start[user])
                    after = min(_FOUR_BITS, stop[user] - 1 - event)
                    ties = _ties_around(time, event, before, after) if baskets else 0
                    fields = (int(age) << _AGE_SHIFT) | (ties << _TIES_SHIFT) | (before << 4) | after
                    places[cursors[number]] = (event << _EVENT_SHIFT) | fields
                cursors[number] += 1


@numba.njit(**INLINE)
def _ties_around(time: np.ndarray, event: int, before: int, after: int) -> int:
    ties = 0
    for offset in range(1 - min(REACH, before), 1 + min(REACH, after)):
        if time[event + offset] == time[event + offset - 1]:
            ties |= 1 << (offset + REACH - 1)
    return ties


@numba.njit(**INLINE)
def _visits_apart(ties: int, offset: int) -> int:
    """From an event's visit to that of the event at this offset from it, with the offset's sign."""
    visits = abs(offset)
    if ties:
        for step in range(min(offset, 0) + 1, max(offset, 0) + 1):
            visits -= (ties >> (step + REACH - 1)) & 1
    return visits if offset > 0 else -visits


@numba.njit(**INLINE)
def strength(counts: np.ndarray, neighbour: int) -> float:
    """A neighbour's four counts as one number. What comes before the item counts half."""
    after = counts[neighbour, NEXT] + counts[neighbour, SOON_AFTER]
    before = counts[neighbour, JUST_BEFORE] + counts[neighbour, SHORTLY_BEFORE]
    return after + before / 2


@numba.njit(**INLINE)
def slot_of(keys: IntArray, size: int, item: int) -> int:
    """Where an item is in a hash table, or would go. `size` is a power of two, and a free slot holds −1."""
    mask = size - 1
    slot = ((item * 0x9E3779B1) >> 12) & mask
    while keys[slot] >= 0 and keys[slot] != item:
        slot = (slot + 1) & mask
    return slot


@numba.njit(**INLINE)
def _kind_of(visits: int) -> int:
    if visits > 0:
        return NEXT if visits == 1 else SOON_AFTER
    return JUST_BEFORE if visits == -1 else SHORTLY_BEFORE


@numba.njit(**HELPER)
def tally(
    events: IntArray, places: IntArray, slots: IntArray, neighbours: IntArray, counts: np.ndarray
) -> int:
    """Fill `neighbours` and their `counts` [neighbours, KINDS] for one item's places. Returns how many.

    `slots` [size, 2] is a hash table from an item to its index in `neighbours`.
    """
    size = 2
    while size < min(len(slots), 4 * REACH * len(places)):
        size *= 2
    keys = slots[:, 0]
    keys[:size] = -1
    found = 0
    for place in places:
        event = place >> _EVENT_SHIFT
        weight = _WEIGHT_OF_AGE[(place >> _AGE_SHIFT) & 255]
        ties = (place >> _TIES_SHIFT) & ((1 << _TIES_BITS) - 1)
        before = min(REACH, (place >> 4) & _FOUR_BITS)
        after = min(REACH, place & _FOUR_BITS)
        for other in range(event - before, event + after + 1):
            if other == event:
                continue
            item = np.int64(events[other])
            slot = slot_of(keys, size, item)
            if keys[slot] < 0:
                keys[slot] = item
                slots[slot, 1] = found
                neighbours[found] = item
                counts[found] = 0
                found += 1
            visits = _visits_apart(ties, other - event)
            counts[slots[slot, 1], _kind_of(visits)] += weight / max(1, abs(visits))
    return found


@numba.njit(**INLINE)
def _encode_entry(item: int, counts: np.ndarray, neighbour: int) -> int:
    entry = item << 32
    for kind in range(KINDS):
        if counts[neighbour, kind]:
            code = min(255, round(CODE_SCALE * np.log1p(counts[neighbour, kind])))
            entry |= code << (8 * kind)
    return entry


@kernel
def _keep_strongest(
    events: IntArray,
    places: IntArray,
    offsets: IntArray,
    numbers: IntArray,
    row_of: IntArray,
    row_events: FloatArray,
    slots: IntArray,
    neighbours: IntArray,
    counts: np.ndarray,
    sizes: IntArray,
    entries: IntArray,
    late: FloatArray,
) -> None:
    """Fill `sizes`, `entries` and `late`, as in `Neighbours`, for the items with these `numbers`."""
    best_scores = np.empty(NEIGHBOURS)
    best = np.zeros(NEIGHBOURS, np.int64)
    written = 0
    for index, number in enumerate(numbers):
        own_places = places[offsets[number] : offsets[number + 1]]
        for place in own_places:
            later_events = place & _FOUR_BITS
            if later_events < LATE_EVENTS:
                late[index] += 1 / (1 << later_events)

        found = tally(events, own_places, slots, neighbours, counts)
        best_scores[:] = -1
        for neighbour in range(found):
            if found <= NEIGHBOURS:
                best[neighbour] = neighbour
            elif strength(counts, neighbour) > best_scores[-1]:
                # Strengths are multiples of 1/120, so popularity only breaks ties.
                tie_break = 0.004 / max(1, row_events[row_of[neighbours[neighbour]]])
                insert(best_scores, best, strength(counts, neighbour) - tie_break, neighbour)

        sizes[index] = min(found, NEIGHBOURS)
        for neighbour in best[: sizes[index]]:
            entries[written] = _encode_entry(np.int64(neighbours[neighbour]), counts, neighbour)
            written += 1
