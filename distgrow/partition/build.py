"""From a log to the tree and the vectors that its rows start from, a lot of items at a time.

First every item gets a top cluster. Then each top cluster is partitioned on its own, by one worker. So a
process holds the vectors of one lot, or of one top cluster if that is more.
"""

from collections.abc import Callable
from dataclasses import fields, replace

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
from distgrow.partition.initial_vectors import starting_vectors
from distgrow.partition.item_features import ContentBlend
from distgrow.partition.tree import Tree, level_sizes


def build_catalog(
    training: Histories,
    items: int,
    settings: Settings,
    comm: Communicator,
    keep: Callable[[int, Tensor], None],
    described: np.ndarray | None = None,
) -> Tree | None:
    """Every worker calls this, and the first gets the tree.

    `keep` is handed starting vectors and the number of their first row. The top clusters follow the last row.
    """
    counts = event_counts(training, items, comm)
    builder = _Builder(
        CooccurrenceEmbedding(training, counts, settings.model.partition_width, settings.seed, comm),
        counts,
        settings,
        comm,
    )
    parts = builder.go(keep, described)
    del builder
    if comm.rank:
        return None
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return Tree(**arrays | {"start": np.append(arrays["start"], len(arrays["item"]))})


class _Builder:
    def __init__(
        self, walk: CooccurrenceEmbedding, counts: np.ndarray, settings: Settings, comm: Communicator
    ) -> None:
        self.walk, self.counts, self.settings, self.comm = walk, counts, settings, comm
        self.lot, self.gpu = CHUNK_NUMBERS // settings.model.partition_width, settings.train.device != "cpu"
        self.negative = settings.has_negative_rows
        self.blend: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda items, vectors: vectors
        self.levels = level_sizes(settings.fading.rank)

    def clustered(self, vectors: np.ndarray) -> np.ndarray:
        if self.settings.fading.partition == "random":
            return np.random.default_rng(self.settings.seed).permutation(vectors)
        return vectors

    def top_clusters(self, described: np.ndarray | None) -> np.ndarray:
        """Of each item. A lot takes every n-th item, so each is a fair sample and can be balanced alone."""
        items, tops = len(self.counts), self.levels[0]
        lots, top = min(-(-items // self.lot), items // tops), np.zeros(items, np.uint8)
        centroids = np.zeros((tops, self.settings.model.partition_width), np.float32)
        for number, members, vectors in self.walk.lots(
            self.walk.items % lots, lots, lambda n: np.arange(n, items, lots)
        ):
            if described is not None and number < self.comm.world_size:
                self.blend = ContentBlend(described, self.counts, members, vectors, self.comm)
            vectors, mass = (
                self.clustered(self.blend(members, vectors)),
                kmeans.mass_of(self.counts[members]),
            )
            if number == 0:
                centroids = kmeans.centroids_of(vectors, mass, tops, self.settings.seed, self.gpu)
            if number < self.comm.world_size:
                centroids = self.comm.all_gather(torch.from_numpy(centroids))[0].numpy()
            if len(members):
                top[members] = kmeans.assign(vectors, mass, centroids)
        return self.comm.all_reduce(torch.from_numpy(top)).numpy()

    def ordered(self, top: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Number the top clusters anew, in place. Returns their items, and their clusters at each level."""
        tops, depth, totals = self.levels[0], len(self.levels), np.zeros((3, self.levels[0]))
        for some in chunk_slices(len(top)):
            weights = None, self.counts[some], kmeans.mass_of(self.counts[some])
            totals += [np.bincount(top[some], each, tops) for each in weights]
        order = balanced_order(totals[:2].T)
        top[:], sizes = np.argsort(order).astype(np.uint8)[top], totals[0, order].astype(np.int64)
        leaves = kmeans.apportion(self.levels[-1], totals[2, order], sizes)
        return sizes, np.round(leaves[:, None] ** np.linspace(0, 1, depth)).astype(np.int64)

    def go(
        self, keep: Callable[[int, Tensor], None], described: np.ndarray | None
    ) -> dict[str, list[np.ndarray]]:
        """On the first worker, the tree's arrays in parts."""
        comm, top = self.comm, self.top_clusters(described)
        sizes, clusters = self.ordered(top)
        first_row = offsets_of(sizes + clusters[:, 1:].sum(1) + self.negative * clusters[:, -1])
        lots, means = (
            runs_within(sizes, self.lot),
            torch.zeros(len(sizes), self.settings.model.partition_width),
        )
        lot_of = owners(np.array([lot.stop - lot.start for lot in lots])).astype(np.uint8)[top]
        parts: dict[str, list[np.ndarray]] = {field.name: [] for field in fields(Tree)}
        for number, members, vectors in self.walk.lots(
            lot_of[self.walk.items], len(lots), lambda n: np.flatnonzero(lot_of == n)
        ):
            trees, starts, labels, vectors = [], [], top[members], self.blend(members, vectors)
            for each in range(len(sizes))[lots[number]] if len(members) else ():
                own = np.flatnonzero(labels == each)
                tree, start = self.subtree(members[own], vectors[own], clusters[each])
                trees.append(tree.moved(each, first_row[each]))
                starts.append(start[:-1])
                means[each] = start[-1]
            if starts:
                keep(int(first_row[lots[number].start]), torch.cat(starts))
            for name, gathered in parts.items():
                mine = [getattr(tree, name) for tree in trees]
                gathered.append(comm.gather_on_rank0(np.concatenate([np.empty(0, Tree.KINDS[name]), *mine])))
        means = comm.all_reduce(means)
        if comm.rank == 0:
            keep(int(first_row[-1]), means.half())
        return parts

    def subtree(self, items: np.ndarray, vectors: np.ndarray, clusters: np.ndarray) -> tuple[Tree, Tensor]:
        counts = self.counts[items]
        labels = kmeans.partition(self.clustered(vectors), counts, clusters, self.settings.seed, self.gpu)
        tree = Tree.of(labels, counts, self.negative)
        named = np.where(tree.item >= 0, items[tree.item], -1).astype(np.int32)
        return replace(tree, item=named), starting_vectors(tree, vectors)
