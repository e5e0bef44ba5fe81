"""From a log to the tree, and to the vectors that the table's rows start from.

There are two passes over the catalog, each a chunk of items at a time. The first gives every item a top
cluster. In the second, each top cluster is partitioned on its own, by one worker. So a process holds the
vectors of one chunk, or of one top cluster if that is more.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgrow.config import Settings
from distgrow.data.arrays import chunk_slices, offsets_of, owners, runs_within
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.partition import kmeans
from distgrow.partition.balance import balanced_order
from distgrow.partition.cooccurrence import CHUNK_NUMBERS, CooccurrenceEmbedding, event_counts
from distgrow.partition.initial_vectors import initial_vectors
from distgrow.partition.item_features import ContentBlend
from distgrow.partition.tree import FIELD_DTYPES, Tree, level_sizes

# Takes the number of a first row, and the initial vectors [n, width] of the rows from there.
SaveVectors = Callable[[int, Tensor], None]


def build_catalog(
    training: Histories,
    items: int,
    settings: Settings,
    comm: Communicator,
    save_vectors: SaveVectors,
    features: np.ndarray | None = None,
) -> Tree | None:
    """Partition the catalog. Every worker calls this; rank 0 gets the tree, and the others None.

    Each worker hands the initial vectors that it makes to `save_vectors`. Those of the top clusters are
    numbered after the last row. `features` [items, any width] are the user's own vectors for the items.
    """
    builder = _Builder(training, items, settings, comm, features)
    parts = builder.build_subtrees(builder.choose_top_clusters(), save_vectors)
    del builder  # its memory is freed before the parts are copied
    if comm.rank != 0:
        return None
    fields = {name: np.concatenate(parts.pop(name)) for name in FIELD_DTYPES}
    fields["start"] = np.append(fields["start"], len(fields["item"]))
    return Tree(**fields)


@dataclass(frozen=True)
class _TopClusters:
    """The result of the first pass."""

    label: np.ndarray  # [items] each item's top cluster, as uint8
    size: np.ndarray  # [tops] the items in each
    level_sizes: np.ndarray  # [tops, depth] the clusters that each is to have at each level, from 1


class _Builder:
    """One worker's part in building the tree. All workers call its methods in step."""

    def __init__(
        self,
        training: Histories,
        items: int,
        settings: Settings,
        comm: Communicator,
        features: np.ndarray | None,
    ) -> None:
        self._settings = settings
        self._comm = comm
        self._features = features
        self._width = settings.model.partition_width
        self._chunk_items = CHUNK_NUMBERS // self._width
        self._gpu = settings.train.device != "cpu"
        self._level_sizes = level_sizes(settings.fading.rank)
        self._counts = event_counts(training, items, comm)
        self._embedding = CooccurrenceEmbedding(training, self._counts, self._width, settings.seed, comm)
        self._blend: ContentBlend | None = None  # fitted in the first pass, if there are features

    def choose_top_clusters(self) -> _TopClusters:
        """The first pass. The top clusters are numbered so that any range of them is a balanced shard."""
        label = self._assign_top_clusters()
        tops = self._level_sizes[0]
        size = np.zeros(tops, np.int64)
        events = np.zeros(tops)
        mass = np.zeros(tops)
        for chunk in chunk_slices(len(label)):
            size += np.bincount(label[chunk], minlength=tops)
            events += np.bincount(label[chunk], self._counts[chunk], minlength=tops)
            mass += np.bincount(label[chunk], kmeans.mass_of(self._counts[chunk]), minlength=tops)

        order = balanced_order(np.stack([size, events]).T)
        label[:] = np.argsort(order).astype(np.uint8)[label]
        item_clusters = kmeans.apportion(self._level_sizes[-1], mass[order], limits=size[order])
        # Under a top cluster, the number of clusters grows by the same factor from each level to the next.
        exponents = np.linspace(0, 1, len(self._level_sizes))
        clusters_per_level = np.round(item_clusters[:, None] ** exponents).astype(np.int64)
        return _TopClusters(label, size[order], clusters_per_level)

    def _assign_top_clusters(self) -> np.ndarray:
        """[items]. A chunk takes every n-th item, so each is a fair sample and can be balanced alone."""
        comm = self._comm
        item_count = len(self._counts)
        tops = self._level_sizes[0]
        chunk_count = -(-item_count // self._chunk_items)
        chunk_count = min(chunk_count, item_count // tops)  # a chunk needs an item for each top cluster

        def items_of(chunk: int) -> np.ndarray:
            return np.arange(chunk, item_count, chunk_count)

        label = np.zeros(item_count, np.uint8)  # there are at most 256 top clusters
        centroids = np.zeros((tops, self._width), np.float32)
        chunks = self._embedding.chunks(self._embedding.items % chunk_count, chunk_count, items_of)
        for chunk, items, vectors in chunks:
            # The blend and the centroids are fitted to chunk 0, and reach each worker with its first chunk.
            is_first_of_worker = chunk < comm.world_size
            if is_first_of_worker and self._features is not None:
                self._blend = ContentBlend(self._features, self._counts, items, vectors, comm)
            if self._blend is not None:
                self._blend.apply_(items, vectors)
            vectors = self._shuffled_if_random(vectors)
            mass = kmeans.mass_of(self._counts[items])
            if chunk == 0:
                centroids = kmeans.fit_centroids(vectors, mass, tops, self._settings.seed, self._gpu)
            if is_first_of_worker:
                centroids = comm.all_gather(torch.from_numpy(centroids))[0].numpy()
            if len(items):
                label[items] = kmeans.assign(vectors, mass, centroids)
        # Each item was labelled by one worker, and is 0 on the others.
        return comm.all_reduce(torch.from_numpy(label)).numpy()

    def build_subtrees(self, tops: _TopClusters, save_vectors: SaveVectors) -> dict[str, list[np.ndarray]]:
        """The second pass. On rank 0, returns each of the tree's fields in parts; `start` lacks its end."""
        row_counts = tops.size + tops.level_sizes[:, 1:].sum(1)
        if self._settings.has_negative_rows:
            row_counts += tops.level_sizes[:, -1]
        first_row = offsets_of(row_counts)

        # Here a chunk is some consecutive top clusters.
        top_ranges = [range(run.start, run.stop) for run in runs_within(tops.size, self._chunk_items)]
        chunk_of_top = owners(np.array([len(top_range) for top_range in top_ranges])).astype(np.uint8)
        chunk_of_item = chunk_of_top[tops.label]

        def items_of(chunk: int) -> np.ndarray:
            return np.flatnonzero(chunk_of_item == chunk)

        top_vectors = torch.zeros(len(tops.size), self._width)
        parts: dict[str, list[np.ndarray]] = {name: [] for name in FIELD_DTYPES}
        chunks = self._embedding.chunks(chunk_of_item[self._embedding.items], len(top_ranges), items_of)
        for chunk, items, vectors in chunks:
            if self._blend is not None:
                self._blend.apply_(items, vectors)
            labels = tops.label[items]
            own_tops = top_ranges[chunk] if chunk < len(top_ranges) else range(0)
            subtrees = []
            row_vectors = []
            for top in own_tops:
                members = np.flatnonzero(labels == top)
                subtree, initial = self._subtree(items[members], vectors[members], tops.level_sizes[top])
                subtrees.append(_as_part(subtree, top, first_row[top]))
                row_vectors.append(initial[:-1])
                top_vectors[top] = initial[-1]
            if own_tops:
                save_vectors(int(first_row[own_tops.start]), torch.cat(row_vectors))
            for name, dtype in FIELD_DTYPES.items():
                arrays = [np.empty(0, dtype), *(getattr(subtree, name) for subtree in subtrees)]
                parts[name].append(self._comm.gather_on_rank0(np.concatenate(arrays)))

        top_vectors = self._comm.all_reduce(top_vectors)
        if self._comm.rank == 0:
            save_vectors(int(first_row[-1]), top_vectors.half())
        return parts

    def _subtree(
        self, items: np.ndarray, vectors: np.ndarray, clusters_per_level: np.ndarray
    ) -> tuple[Tree, Tensor]:
        """The tree of one top cluster's items, and its initial vectors [rows + 1, width]."""
        settings = self._settings
        counts = self._counts[items]
        clustered = self._shuffled_if_random(vectors)
        labels = kmeans.nested_labels(clustered, counts, clusters_per_level, settings.seed, self._gpu)
        tree = Tree.of(labels, counts, settings.has_negative_rows)  # its items are indices into `items`
        catalog_items = np.where(tree.item >= 0, items[tree.item], -1).astype(np.int32)
        return replace(tree, item=catalog_items), initial_vectors(tree, vectors)

    def _shuffled_if_random(self, vectors: np.ndarray) -> np.ndarray:
        """What k-means gets. A random partition has the usual shape, with items in each other's places."""
        if self._settings.fading.partition == "random":
            return np.random.default_rng(self._settings.seed).permutation(vectors)
        return vectors


def _as_part(subtree: Tree, top: int, first_row: int) -> Tree:
    """A top cluster's tree, renumbered as a part of the whole. `start` loses its end, so that parts join."""
    return replace(
        subtree,
        start=subtree.start[:-1] + first_row,
        parent=np.where(subtree.parent >= 0, subtree.parent + first_row, -1),
        top=subtree.top + top,
    )
