"""Item vectors from co-occurrence, for k-means to cluster.

Random vectors take a few steps of subspace iteration on the item → window → item walk. Stopping early keeps
the small communities that a converged SVD of this width would smooth away.

Only the windows' vectors are kept, each worker's for its own share of the log. An item's vector is the sum
of its windows', and exists only while its lot of items is being worked on. The sums are of integers, so
they do not depend on how the log is shared out.
"""

import itertools
from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data import noise
from distgrow.data.arrays import CHUNK_SIZE, offsets_of, owners, ranges, runs_within, stable_order
from distgrow.data.histories import Histories
from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.communicator import Communicator
from distgrow.jit.compiling import parallel_kernel
from distgrow.jit.simd import prefetch_row
from distgrow.jit.softmax import Array

WINDOW = 10
ROUNDS = 8
LEAST_WINDOWS = 1_500_000  # that are kept; a larger catalog keeps one for every three items
CHUNK_NUMBERS = 1 << 24  # in the vectors of a lot that k-means gets
_LOT = 8192  # items in the walk, which stay in cache
_SAMPLE = 50_000
_SPREAD = 32  # the standard deviation of a vector's entries, as bytes
_AHEAD = 12  # windows whose vectors are on their way to the cache
Turn = tuple[Array, Array]  # some of this worker's items, and the worker that sums each


def most_windows(items: int) -> int:
    return max(LEAST_WINDOWS, items // 3)


def event_counts(histories: Histories, items: int, comm: Communicator) -> Array:
    counts, share = np.zeros(items, np.int32), histories.share(comm.rank, comm.world_size)
    for users in runs_within(share.lengths, CHUNK_SIZE):
        np.add.at(counts, share[users].events(), np.int32(1))
    return comm.all_reduce(torch.from_numpy(counts)).numpy()


def _windows(share: Histories) -> Iterator[Histories]:
    for users in runs_within(share.lengths, CHUNK_SIZE):
        some = share[users]
        count = -(-some.lengths // WINDOW)
        start = np.repeat(some.start, count) + ranges(np.zeros_like(count), count) * WINDOW
        yield Histories(some.item, start, np.minimum(start + WINDOW, np.repeat(some.stop, count)))


def _kept_windows(histories: Histories, counts: Array, seed: int, comm: Communicator) -> list[Histories]:
    """Of this worker's share. Where there are too many, those with a rare item are the likeliest to stay."""
    share, most = histories.share(comm.rank, comm.world_size), most_windows(len(counts))
    if comm.all_reduce(torch.tensor([(-(-share.lengths // WINDOW)).sum()])) <= most:
        return list(_windows(share))

    def grades(windows: Histories) -> Array:
        rarest = np.minimum.reduceat(counts[windows.events()], offsets_of(windows.lengths)[:-1])
        return (
            (32 * np.log2(rarest * noise.uniform(windows.start, seed)) + 1024).clip(0, 2047).astype(np.int16)
        )

    graded = [grades(windows) for windows in _windows(share)]
    tally = sum((np.bincount(each, minlength=2048) for each in graded), np.zeros(2048, np.int64))
    bar = np.searchsorted(comm.all_reduce(torch.from_numpy(tally)).numpy().cumsum(), most)
    return [windows[each <= bar] for windows, each in zip(_windows(share), graded, strict=True)]


class CooccurrenceEmbedding:
    """Every worker builds one, and calls its methods in step with the others."""

    def __init__(
        self, histories: Histories, counts: Array, width: int, seed: int, comm: Communicator
    ) -> None:
        self._comm, self._width, self._seed = comm, width, seed
        windows = self._index(_kept_windows(histories, counts, seed, comm))
        self._sum = torch.int32 if int(counts.max()) * WINDOW * 127 < 2**31 else torch.int64
        stride = max(1, len(counts) // _SAMPLE)
        sample = self._deal(np.where(self.items % stride, comm.world_size, 0), 1)[0]
        turns = self._deal(self.items // _LOT, -(-len(counts) // _LOT))
        self._centres, following = (np.zeros((windows, width), np.int16) for _ in range(2))
        for which, _ in turns:
            self._spread(which, self._random(self.items[which]), self._centres)
        self._whiten(sample)
        for _ in range(ROUNDS - 1):
            for turn in turns:
                route, _, places, sums = self._summed(turn)
                vectors = self._unit(sums, _SPREAD * width**0.5).round_().clamp_(-127, 127).to(torch.int8)
                self._spread(turn[0], route.answer(vectors[places])[0].numpy(), following)
            self._centres, following = following, self._centres
            following[:] = 0
            self._whiten(sample)

    def _index(self, kept: list[Histories]) -> int:
        """`items[n]` is in the windows `_in[_first[n]:_first[n + 1]]`. Returns the number of windows."""
        pairs, done, windows = np.empty(sum(int(each.lengths.sum()) for each in kept), np.int64), 0, 0
        while kept:
            each = kept.pop()
            some = each.events().astype(np.int64) << 32 | owners(each.lengths) + windows
            pairs[done : done + len(some)], done, windows = some, done + len(some), windows + len(each)
        pairs.sort()
        window, item = pairs.view(np.int32).reshape(-1, 2).T
        self._first = np.flatnonzero(np.concatenate([[True], item[1:] != item[:-1], [True]])[: len(item) + 1])
        self.items, self._in = item[self._first[:-1]], window.copy()
        return windows

    def _deal(self, lot: Array, lots: int) -> list[Turn]:
        """In each turn, each worker gets one lot. `lot` has a number for each of `items`."""
        size, order = self._comm.world_size, stable_order(lot).astype(np.int32)
        edges = offsets_of(np.bincount(lot // size, minlength=-(-lots // size)))[: -(-lots // size) + 1]
        return [(order[a:b], (lot[order[a:b]] % size).astype(np.int16)) for a, b in itertools.pairwise(edges)]

    def _random(self, items: Array) -> Array:
        words = -(-self._width // 8)
        keys = items.astype(np.int64)[:, None] * words + np.arange(words)
        return np.ascontiguousarray(noise.mix(keys, self._seed).view(np.int8)[:, : self._width] | 1)

    def _spread(self, which: Array, vectors: Array, centres: Array) -> None:
        _scatter(vectors, *self._members(which), centres, torch.get_num_threads())

    def _members(self, which: Array) -> tuple[Array, Array]:
        sizes = self._first[which + 1] - self._first[which]
        if len(which) and (np.diff(which) == 1).all():
            return self._in[self._first[which[0]] : self._first[which[-1] + 1]], offsets_of(sizes)
        return self._in[ranges(self._first[which], sizes)], offsets_of(sizes)

    def _summed(self, turn: Turn) -> tuple[AllToAllPlan, Array, Tensor | slice, Tensor]:
        """The items of this worker's lot that are in a window, each arrival's place among them, and sums."""
        which, owner = turn
        route, sums = (
            AllToAllPlan(self._comm, owner, self.items[which, None]),
            torch.empty(len(which), self._width, dtype=self._sum),
        )
        _gather(self._centres, *self._members(which), sums.numpy(), torch.get_num_threads())
        if self._comm.world_size == 1:
            return route, route.keys[:, 0], slice(None), sums
        items, places = map(torch.from_numpy, np.unique(route.keys[:, 0], return_inverse=True))
        return (
            route,
            items.numpy(),
            places,
            sums.new_zeros(len(items), self._width).index_add_(0, places, route.ask(sums)),
        )

    def _whiten(self, sample: Turn) -> None:
        """Find the turn to equal variance in every direction, or the walk's slowest modes would take over."""
        rows, turn = F.normalize(self._summed(sample)[3].float()).mul_(1024).round_(), torch.eye(self._width)
        if rows.any():
            variance, axes = torch.linalg.eigh(
                sum(part.double().T @ part.double() for part in rows.split(_LOT)) / len(rows)
            )
            # Turning back again makes the result unique, whatever signs the axes came with.
            turn = (axes * variance.clamp_min(1e-4 * float(variance[-1])).rsqrt() @ axes.T).float()
        self._turn = self._comm.all_gather(turn)[0]

    def _unit(self, sums: Tensor, length: float = 1) -> Tensor:
        vectors = sums.float() @ self._turn
        return vectors.mul_(length / torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min_(1e-9))

    def lots(
        self, lot: Array, lots: int, members: Callable[[int], Array]
    ) -> Iterator[tuple[int, Array, Array]]:
        """A turn at a time: this worker's lot's number, its sorted `members`, and their unit vectors.

        In the last turn a number may be `lots` or more, and then it has no members.
        """
        for count, turn in enumerate(self._deal(lot, lots)):
            number, (_, items, _, sums) = count * self._comm.world_size + self._comm.rank, self._summed(turn)
            wanted = members(number) if number < lots else np.empty(0, np.int64)
            vectors, places = np.empty((len(wanted), self._width), np.float32), np.searchsorted(wanted, items)
            for some in np.array_split(
                np.setdiff1d(np.arange(len(wanted)), places, True), len(wanted) // _LOT + 1
            ):
                vectors[some] = F.normalize(torch.from_numpy(self._random(wanted[some])).float())
            for at in range(0, len(items), _LOT):
                vectors[places[at : at + _LOT]] = self._unit(sums[at : at + _LOT])
            del sums
            yield number, wanted, vectors


@parallel_kernel
def _gather(centres: Array, windows: Array, first: Array, sums: Array, parts: int) -> None:
    for part in numba.prange(parts):
        for n in range(len(sums) * np.int64(part) // parts, len(sums) * (np.int64(part) + 1) // parts):
            total = sums[n]
            for column in range(len(total)):
                total[column] = 0
            for at in range(first[n], first[n + 1]):
                prefetch_row(centres, windows[min(at + _AHEAD, len(windows) - 1)])
                centre = centres[windows[at]]
                for column in range(len(total)):
                    total[column] += centre[column]


@parallel_kernel
def _scatter(vectors: Array, windows: Array, first: Array, centres: Array, parts: int) -> None:
    for part in numba.prange(parts):  # each thread writes its own windows
        low, high = len(centres) * np.int64(part) // parts, len(centres) * (np.int64(part) + 1) // parts
        mine, found = np.empty((len(windows) + 1, 2), np.int32), 0
        for n in range(len(vectors)):
            for at in range(first[n], first[n + 1]):
                mine[found, 0], mine[found, 1] = windows[at], n
                found += (low <= windows[at]) & (windows[at] < high)
        for at in range(found):
            prefetch_row(centres, mine[min(at + _AHEAD, found - 1), 0])
            centre, vector = centres[mine[at, 0]], vectors[mine[at, 1]]
            for column in range(len(vector)):
                centre[column] += vector[column]
