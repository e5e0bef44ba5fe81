"""The partition as a tree, and its layout as rows of the table.

The top clusters hang from the root, whose few rows are dense parameters. Every other node (a nested
cluster, an item, a ⊥) is a row of the sharded table. Siblings form a *group* of consecutive rows, and all
rows under one top cluster are consecutive, so a shard is a range of rows and a path never leaves it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from distgrow.data.arrays import chunk_slices, offsets_of, owners, ranges, stable_order

WIDEST_LEVEL = 256  # more clusters than this are nested
# Stored beside the fields, so that a worker maps them and reads only its own rows' part.
_DERIVED = ("events", "group", "row", "below", "everything")


def level_sizes(rank: int) -> list[int]:
    """How many clusters each level has, ending with r."""
    depth = max(1, math.ceil(math.log(rank, WIDEST_LEVEL) - 1e-9))
    return [round(rank ** (level / depth)) for level in range(1, depth + 1)]


@dataclass(frozen=True)
class Tree:
    start: np.ndarray  # [groups + 1] first row of each group
    parent: np.ndarray  # [groups] the row above a group, or −1 right under a top cluster
    top: np.ndarray  # [groups] the top cluster above a group
    level: np.ndarray  # [groups] from 0, under a top cluster, to depth − 1, which holds items
    item: np.ndarray  # [rows] the item of a row, or −1 for a cluster or ⊥
    count: np.ndarray  # [rows] training events at or below a row
    KINDS: ClassVar[dict[str, Any]] = {
        "start": np.int64, "parent": np.int64, "top": np.int64,
        "level": np.int32, "item": np.int32, "count": np.float32,
    }  # fmt: skip

    @staticmethod
    def of(labels: np.ndarray, counts: np.ndarray, negative: bool) -> Tree:
        """Lay out nested clusters. `labels` [items, depth] numbers each level's clusters from 0."""
        depth, sizes = labels.shape[1], labels.max(0) + 1
        spare = np.arange(sizes[-1] if negative else 0)
        above, events = [], []  # for each level's nodes: the cluster above, and their events
        for level in range(1, depth):
            above.append(np.zeros(sizes[level], np.int64))
            above[-1][labels[:, level]] = labels[:, level - 1]
            events.append(np.bincount(labels[:, level], counts))
        above.append(np.concatenate([labels[:, -1], spare]))
        events.append(np.concatenate([counts, np.zeros(len(spare))]))
        tops = [np.arange(sizes[0])]
        for level in range(depth - 1):
            tops.append(tops[-1][above[level]])
        # Clusters of all levels, numbered end to end, are the groups; order them by top cluster.
        first, top = offsets_of(sizes), np.concatenate(tops)
        by_top = stable_order(top)
        group = np.argsort(by_top)[np.concatenate([first[n] + above[n] for n in range(depth)])]
        node = stable_order(group)
        row = np.empty_like(node)
        row[node] = np.arange(len(node))
        clusters = first[-1] - first[1]
        item = np.concatenate([np.full(clusters, -1), np.arange(len(labels)), np.full(len(spare), -1)])
        return Tree(
            start=offsets_of(np.bincount(group)),
            parent=np.concatenate([np.full(sizes[0], -1), row[:clusters]])[by_top],
            top=top[by_top],
            level=owners(sizes)[by_top],
            item=item[node].astype(np.int32),
            count=np.concatenate(events)[node].astype(np.float32),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in (*self.KINDS, *_DERIVED)}

    @staticmethod
    def stored(arrays: dict[str, np.ndarray]) -> Tree:
        tree = Tree(**{name: arrays[name] for name in Tree.KINDS})
        vars(tree).update(arrays)
        return tree

    def moved(self, top: int, row: int) -> Tree:
        """As a part of a larger tree, where it begins at this top cluster and row. `start` loses its end."""
        parent = np.where(self.parent >= 0, self.parent + row, -1)
        return replace(self, start=self.start[:-1] + row, parent=parent, top=self.top + top)

    @cached_property
    def depth(self) -> int:
        return int(self.level.max()) + 1

    @cached_property
    def tops(self) -> int:
        return int(self.top[-1]) + 1

    @cached_property
    def clusters(self) -> int:
        """r: the clusters that hold items."""
        return int((self.level == self.depth - 1).sum())

    @cached_property
    def size(self) -> np.ndarray:
        return np.diff(self.start)

    @cached_property
    def events(self) -> np.ndarray:
        """[groups] training events at or below a group."""
        return np.add.reduceat(self.count, self.start[:-1])

    @cached_property
    def widest(self) -> int:
        return int(self.size.max())

    @cached_property
    def top_groups(self) -> np.ndarray:
        """[tops] the group right under a top cluster."""
        return np.flatnonzero(self.level == 0)

    @cached_property
    def group(self) -> np.ndarray:
        """[rows] the group of a row."""
        return owners(self.size)

    @cached_property
    def row(self) -> np.ndarray:
        """[items] the row of an item."""
        result = np.empty(self.item.max() + 1, np.int32)
        for stretch in chunk_slices(len(self.item)):
            rows = np.flatnonzero(self.item[stretch] >= 0) + stretch.start
            result[self.item[rows]] = rows
        return result

    @cached_property
    def below(self) -> np.ndarray:
        """[rows] the group below a cluster's row, or −1."""
        result = np.full(len(self.item), -1, np.int32)
        nested = np.flatnonzero(self.parent >= 0)
        result[self.parent[nested]] = nested
        return result

    @cached_property
    def everything(self) -> np.ndarray:
        """[rows] whether a row is an item or lies above one, as all but ⊥ do."""
        return (self.item >= 0) | (self.below >= 0)

    def paths(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item's top cluster, and its rows from there down [..., depth]."""
        rows = np.empty((*items.shape, self.depth), np.int64)
        row = self.row[items]
        for level in reversed(range(self.depth)):
            rows[..., level], group = row, self.group[row]
            row = self.parent[group]
        return self.top[group], rows

    def rows_of(self, groups: np.ndarray) -> np.ndarray:
        return ranges(self.start[groups], self.size[groups])

    def reaching(self, items: np.ndarray | None) -> np.ndarray:
        """[rows] whether a row is one of these items (by default, any item) or lies above one."""
        if items is None:
            return self.everything
        marked = np.zeros(len(self.item), bool)
        marked[self.paths(items)[1]] = True
        return marked

    def shard_offsets(self, workers: int) -> np.ndarray:
        """Worker w holds rows `cuts[w]:cuts[w + 1]`, which evens out rows and events together."""
        rows = len(self.item)
        if self.clusters == 1:
            return np.arange(workers + 1) * rows // workers
        bounds = np.append(self.start[self.top_groups], rows)
        events = self.events[self.top_groups].astype(np.float64)
        cost = np.append(0, np.cumsum(events / max(events.sum(), 1))) + bounds / rows
        return bounds[np.abs(cost - np.linspace(0, cost[-1], workers + 1)[:, None]).argmin(1)]
