"""Item vectors from co-occurrence, for k-means to cluster.

Histories are cut into windows of a few events. Items start from random vectors, and then take a few rounds of
subspace iteration: a window's vector is the sum of its items', and an item's is the whitened, normalised sum
of its windows'. Stopping early keeps the small communities that a converged SVD of this width would smooth
away.

Only the windows' vectors are kept, each worker's for its own share of the log. Items' vectors are summed from
them a chunk of items at a time. The sums are of integers, so they do not depend on the number of workers.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data import noise
from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, offsets_of, ranges, runs_within, stable_order
from distgrow.data.histories import Histories
from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.communicator import Communicator
from distgrow.partition.window_index import WindowIndex

WINDOW = 10  # events
ROUNDS = 8
LEAST_WINDOWS = 1_500_000  # that are kept; a larger catalog keeps one for every three items
CHUNK_NUMBERS = 1 << 24  # in the vectors of a chunk of items that k-means gets
_CACHED_ITEMS = 8192  # a chunk of items whose vectors stay in cache
_WHITENING_ITEMS = 50_000  # the sample whose covariance is measured
_WHITENING_SCALE = 1024  # its unit vectors are rounded to whole numbers at this scale, so sums are exact
_INT8_STD = 32  # the standard deviation of an item vector's entries, as int8
_INT8_MAX = 127
_PRIORITIES = 2048  # the distinct priorities that windows can have


def most_windows(items: int) -> int:
    """About how many windows all workers together keep for a catalog of this size."""
    return max(LEAST_WINDOWS, items // 3)


def event_counts(histories: Histories, items: int, comm: Communicator) -> np.ndarray:
    """[items] each item's number of events. Every worker calls this, and counts its own share."""
    counts = np.zeros(items, np.int32)
    share = histories.share(comm.rank, comm.world_size)
    for users in runs_within(share.lengths, CHUNK_SIZE):
        np.add.at(counts, share[users].events(), np.int32(1))
    return comm.all_reduce(torch.from_numpy(counts)).numpy()


def _window_counts(histories: Histories) -> np.ndarray:
    return -(-histories.lengths // WINDOW)


def _windows(share: Histories) -> Iterator[Histories]:
    """Each window as a history of its own, for a chunk of users at a time."""
    for users in runs_within(share.lengths, CHUNK_SIZE):
        histories = share[users]
        counts = _window_counts(histories)
        number_in_history = ranges(np.zeros_like(counts), counts)
        start = np.repeat(histories.start, counts) + number_in_history * WINDOW
        stop = np.minimum(start + WINDOW, np.repeat(histories.stop, counts))
        yield Histories(histories.item, start, stop)


def _priorities(windows: Histories, counts: np.ndarray, seed: int) -> np.ndarray:
    """[windows] the logarithm of a uniform draw times the events of the rarest item. The lowest are kept."""
    rarest = np.minimum.reduceat(counts[windows.events()], offsets_of(windows.lengths)[:-1])
    draw = rarest * noise.uniform(windows.start, seed)
    priorities = 32 * np.log2(draw) + _PRIORITIES // 2
    return priorities.clip(0, _PRIORITIES - 1).astype(np.int16)


def _kept_windows(histories: Histories, counts: np.ndarray, seed: int, comm: Communicator) -> list[Histories]:
    """This worker's windows. Where there are too many, those with a rare item are the likeliest to stay."""
    share = histories.share(comm.rank, comm.world_size)
    limit = most_windows(len(counts))
    total = comm.all_reduce(torch.tensor([_window_counts(share).sum()]))
    if total <= limit:
        return list(_windows(share))

    chunk_priorities = [_priorities(windows, counts, seed) for windows in _windows(share)]
    histogram = np.zeros(_PRIORITIES, np.int64)
    for priorities in chunk_priorities:
        histogram += np.bincount(priorities, minlength=_PRIORITIES)
    histogram = comm.all_reduce(torch.from_numpy(histogram)).numpy()
    threshold = np.searchsorted(histogram.cumsum(), limit)
    return [
        windows[priorities <= threshold]
        for windows, priorities in zip(_windows(share), chunk_priorities, strict=True)
    ]


@dataclass(frozen=True)
class _Exchange:
    """One all-to-all, in which each worker collects the sums for one chunk of items."""

    entries: np.ndarray  # [n] the entries of this worker's index whose items are in any of those chunks
    owner: np.ndarray  # [n] the worker whose chunk each is in


@dataclass(frozen=True)
class _ItemSums:
    """The result of an `_Exchange` on one worker, for those items of its chunk that are in any window."""

    items: np.ndarray  # [m] sorted
    sums: Tensor  # [m, width] of their windows' vectors, over all workers
    plan: AllToAllPlan  # by which the workers' partial sums arrived
    item_of_arrival: Tensor | slice  # for each partial sum, its item's index in `items`

    def send_back(self, vectors: Tensor) -> np.ndarray:
        """[m, width] → [n, width]: give each worker the vectors of the entries that it sent sums for."""
        return self.plan.combine(vectors[self.item_of_arrival])[0].numpy()


class CooccurrenceEmbedding:
    """The windows' vectors after the last round, from which `chunks` gives the items' vectors.

    Every worker builds one, and calls its methods in step with the others.
    """

    def __init__(
        self, histories: Histories, counts: np.ndarray, width: int, seed: int, comm: Communicator
    ) -> None:
        """`counts` [items] is from `event_counts`, and `width` is that of the vectors."""
        self._comm = comm
        self._width = width
        self._seed = seed
        self._index = WindowIndex(_kept_windows(histories, counts, seed, comm))
        largest_sum = int(counts.max()) * WINDOW * _INT8_MAX
        self._sum_dtype = torch.int32 if largest_sum < 2**31 else torch.int64
        self._window_vectors = np.zeros((self._index.window_count, width), np.int16)
        self._whitening = torch.eye(width)
        self._iterate(len(counts))

    @property
    def items(self) -> np.ndarray:
        """The sorted items that are in any of this worker's windows."""
        return self._index.items

    def chunks(
        self, chunk_of_item: np.ndarray, chunk_count: int, items_of: Callable[[int], np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """This worker's chunks: each one's number, its items [n], and their unit vectors [n, width].

        `chunk_of_item` has the chunk of each of `self.items`, and `items_of` gives all of a chunk's items,
        sorted. Chunk c goes to worker c mod the number of workers. All workers yield equally often, so a
        worker's last number may be `chunk_count` or more, and then has no items.
        """
        for number, exchange in enumerate(self._exchanges(chunk_of_item, chunk_count)):
            chunk = number * self._comm.world_size + self._comm.rank
            items = items_of(chunk) if chunk < chunk_count else np.empty(0, np.int64)
            yield chunk, items, self._unit_vectors(items, self._item_sums(exchange))

    def _iterate(self, catalog_size: int) -> None:
        """Fill in the windows' vectors and the whitening."""
        # Rank 0 alone collects the sample. The other items get a chunk that no exchange reaches.
        is_sampled = self.items % max(1, catalog_size // _WHITENING_ITEMS) == 0
        (sample,) = self._exchanges(np.where(is_sampled, 0, self._comm.world_size), chunk_count=1)
        del is_sampled
        exchanges = self._exchanges(self.items // _CACHED_ITEMS, -(-catalog_size // _CACHED_ITEMS))

        for exchange in exchanges:
            vectors = self._random_vectors(self.items[exchange.entries])
            self._index.add_to_windows(exchange.entries, vectors, self._window_vectors)
        self._fit_whitening(sample)

        next_vectors = np.zeros(self._window_vectors.shape, np.int16)
        for _ in range(ROUNDS - 1):
            for exchange in exchanges:
                summed = self._item_sums(exchange)
                scaled = self._whitened(summed.sums, length=_INT8_STD * self._width**0.5)
                quantised = scaled.round_().clamp_(-_INT8_MAX, _INT8_MAX).to(torch.int8)
                self._index.add_to_windows(exchange.entries, summed.send_back(quantised), next_vectors)
            self._window_vectors, next_vectors = next_vectors, self._window_vectors
            next_vectors[:] = 0
            self._fit_whitening(sample)

    def _exchanges(self, chunk_of_item: np.ndarray, chunk_count: int) -> list[_Exchange]:
        """Enough to give each of the first `chunk_count` chunks to a worker, one for each at a time."""
        workers = self._comm.world_size
        exchange_count = -(-chunk_count // workers)
        by_chunk = stable_order(chunk_of_item).astype(np.int32)
        sizes = np.bincount(chunk_of_item // workers, minlength=exchange_count)[:exchange_count]
        exchanges = []
        for begin, end in itertools.pairwise(offsets_of(sizes)):
            entries = by_chunk[begin:end]
            owner = (chunk_of_item[entries] % workers).astype(np.int16)
            exchanges.append(_Exchange(entries, owner))
        return exchanges

    def _item_sums(self, exchange: _Exchange) -> _ItemSums:
        plan = AllToAllPlan(self._comm, exchange.owner, self.items[exchange.entries, None])
        partial_sums = torch.empty(len(exchange.entries), self._width, dtype=self._sum_dtype)
        self._index.sum_windows(exchange.entries, self._window_vectors, partial_sums.numpy())
        arrived_items = plan.keys[:, 0]
        if self._comm.world_size == 1:
            return _ItemSums(arrived_items, partial_sums, plan, slice(None))
        items, inverse = np.unique(arrived_items, return_inverse=True)
        item_of_arrival = torch.from_numpy(inverse)
        sums = partial_sums.new_zeros(len(items), self._width)
        sums.index_add_(0, item_of_arrival, plan.dispatch(partial_sums))
        return _ItemSums(items, sums, plan, item_of_arrival)

    def _random_vectors(self, items: np.ndarray) -> np.ndarray:
        """int8 [n, width], a function of the item and the seed. Entries are odd, so their mean is zero."""
        words = -(-self._width // 8)  # each 64-bit draw gives eight entries
        keys = items.astype(np.int64)[:, None] * words + np.arange(words)
        entries = noise.mix(keys, self._seed).view(np.int8)[:, : self._width]
        return np.ascontiguousarray(entries | 1)

    def _fit_whitening(self, sample: _Exchange) -> None:
        """Find the map to equal variance in every direction, without which a few would take over."""
        vectors = F.normalize(self._item_sums(sample).sums.float()).mul_(_WHITENING_SCALE).round_()
        whitening = torch.eye(self._width)
        if vectors.any():
            second_moment = sum(part.double().T @ part.double() for part in vectors.split(_CACHED_ITEMS))
            variances, axes = torch.linalg.eigh(second_moment / len(vectors))
            scales = variances.clamp_min(1e-4 * float(variances[-1])).rsqrt()
            # Rotating back again (ZCA) makes the result unique, whatever signs the axes came with.
            whitening = ((axes * scales) @ axes.T).float()
        self._whitening = self._comm.all_gather(whitening)[0]

    def _whitened(self, sums: Tensor, length: float = 1) -> Tensor:
        """[n, width] → the same, whitened and then scaled to this length."""
        vectors = sums.float() @ self._whitening
        norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min_(1e-9)
        return vectors.mul_(length / norms)

    def _unit_vectors(self, items: np.ndarray, summed: _ItemSums) -> np.ndarray:
        """[n, width] for the sorted `items` of a chunk. One that is in no window keeps its random vector."""
        vectors = np.empty((len(items), self._width), np.float32)
        with_windows = np.searchsorted(items, summed.items)
        without_windows = np.setdiff1d(np.arange(len(items)), with_windows, assume_unique=True)
        for positions in np.array_split(without_windows, len(items) // _CACHED_ITEMS + 1):
            random_vectors = torch.from_numpy(self._random_vectors(items[positions]))
            vectors[positions] = F.normalize(random_vectors.float())
        for part in chunk_slices(len(with_windows), _CACHED_ITEMS):
            vectors[with_windows[part]] = self._whitened(summed.sums[part])
        return vectors
