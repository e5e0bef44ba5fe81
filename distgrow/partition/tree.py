"""The partition as a tree, and its layout as rows of the table.

The top clusters hang from the root, and their few vectors are dense parameters. Every other node is a row of
the sharded table: a nested cluster, an item, or a cluster's negative row ⊥, which some kinds of fading use.
Siblings form a *group* of consecutive rows. All rows under one top cluster are consecutive too, so a shard is
a range of rows, and the path from a top cluster to an item never leaves it.

For example, top cluster 0 has the clusters A = {item 2, item 0} and B = {item 3}, and top cluster 1 has only
C = {item 1}:

    row     0   1 | 2   3 | 4 | 5 | 6
    node    A   B | 0   2 | 3 | C | 1
    group   0     | 1     | 2 | 3 | 4
    level   0     | 1     | 1 | 0 | 1
    top     0     | 0     | 0 | 1 | 1
    parent  −1    | 0     | 1 | −1| 5
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distgrow.data.arrays import chunk_slices, offsets_of, owners, ranges, stable_order

MAX_BRANCHING = 256  # more clusters than this are nested
FIELD_DTYPES: dict[str, type[np.number]] = {
    "start": np.int64,
    "parent": np.int64,
    "top": np.int64,
    "level": np.int32,
    "item": np.int32,
    "count": np.float32,
}
# Stored beside the fields, so that a worker maps them and reads only its own rows' part.
_STORED_PROPERTIES = ("events", "group", "row", "below", "everything")


def level_sizes(clusters: int) -> list[int]:
    """How many clusters each level has, from the top clusters to the `clusters` that hold items."""
    depth = max(1, math.ceil(math.log(clusters, MAX_BRANCHING) - 1e-9))
    return [round(clusters ** (level / depth)) for level in range(1, depth + 1)]


@dataclass(frozen=True)
class Tree:
    """The catalog's nested clusters, as arrays over the table's rows and over their groups."""

    start: np.ndarray  # [groups + 1] first row of each group
    parent: np.ndarray  # [groups] the row above a group, or −1 right under a top cluster
    top: np.ndarray  # [groups] the top cluster above a group
    level: np.ndarray  # [groups] from 0, under a top cluster, to depth − 1, which holds items
    item: np.ndarray  # [rows] the item of a row, or −1 for a cluster or ⊥
    count: np.ndarray  # [rows] training events at or below a row

    @staticmethod
    def of(labels: np.ndarray, counts: np.ndarray, negative_rows: bool) -> Tree:
        """Lay out nested clusters. `labels` [items, depth] numbers each level's clusters from 0.

        `counts` [items] has the items' events. With `negative_rows`, a ⊥ ends each cluster of items.
        """
        items, depth = labels.shape
        clusters_per_level = labels.max(0) + 1
        # The clusters of all levels are numbered end to end. Each has its children in one group.
        level_offsets = offsets_of(clusters_per_level)
        nested_clusters = level_offsets[-1] - level_offsets[1]
        negatives = clusters_per_level[-1] if negative_rows else 0

        # The nodes that become rows: the nested clusters level by level, then the items, then the ⊥.
        node_parents = []
        node_events = []
        top_of_level = [np.arange(clusters_per_level[0])]
        for level in range(1, depth):
            parent_labels = np.zeros(clusters_per_level[level], np.int64)
            parent_labels[labels[:, level]] = labels[:, level - 1]
            node_parents.append(level_offsets[level - 1] + parent_labels)
            node_events.append(np.bincount(labels[:, level], counts))
            top_of_level.append(top_of_level[-1][parent_labels])
        node_parents.append(level_offsets[-2] + np.concatenate([labels[:, -1], np.arange(negatives)]))
        node_events.append(np.concatenate([counts, np.zeros(negatives)]))
        node_items = np.concatenate([np.full(nested_clusters, -1), np.arange(items), np.full(negatives, -1)])

        # Groups are in the order of their top clusters, and rows in the order of their groups.
        top_of_cluster = np.concatenate(top_of_level)
        cluster_of_group = stable_order(top_of_cluster)
        group_of_cluster = np.argsort(cluster_of_group)
        group_of_node = group_of_cluster[np.concatenate(node_parents)]
        node_of_row = stable_order(group_of_node)
        row_of_node = np.empty_like(node_of_row)
        row_of_node[node_of_row] = np.arange(len(node_of_row))
        row_of_cluster = np.concatenate([np.full(clusters_per_level[0], -1), row_of_node[:nested_clusters]])
        return Tree(
            start=offsets_of(np.bincount(group_of_node)),
            parent=row_of_cluster[cluster_of_group],
            top=top_of_cluster[cluster_of_group],
            level=owners(clusters_per_level)[cluster_of_group],
            item=node_items[node_of_row].astype(np.int32),
            count=np.concatenate(node_events)[node_of_row].astype(np.float32),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """What a run stores of the tree, by name."""
        return {name: getattr(self, name) for name in (*FIELD_DTYPES, *_STORED_PROPERTIES)}

    @staticmethod
    def stored(arrays: dict[str, np.ndarray]) -> Tree:
        """The tree whose `arrays()` these are. They are not copied, so they may be mapped from a file."""
        tree = Tree(**{name: arrays[name] for name in FIELD_DTYPES})
        vars(tree).update(arrays)  # which is where `cached_property` looks first
        return tree

    @cached_property
    def depth(self) -> int:
        """The number of rows on an item's path."""
        return int(self.level.max()) + 1

    @cached_property
    def tops(self) -> int:
        """The number of top clusters."""
        return int(self.top[-1]) + 1

    @cached_property
    def clusters(self) -> int:
        """The number of clusters that hold items: the paper's r."""
        return int((self.level == self.depth - 1).sum())

    @cached_property
    def size(self) -> np.ndarray:
        """[groups] the rows in a group."""
        return np.diff(self.start)

    @cached_property
    def events(self) -> np.ndarray:
        """[groups] training events at or below a group."""
        return np.add.reduceat(self.count, self.start[:-1])

    @cached_property
    def widest(self) -> int:
        """The size of the largest group."""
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
        row_of_item = np.empty(self.item.max() + 1, np.int32)
        for chunk in chunk_slices(len(self.item)):
            rows = np.flatnonzero(self.item[chunk] >= 0) + chunk.start
            row_of_item[self.item[rows]] = rows
        return row_of_item

    @cached_property
    def below(self) -> np.ndarray:
        """[rows] the group below a cluster's row, or −1."""
        group_below = np.full(len(self.item), -1, np.int32)
        nested_groups = np.flatnonzero(self.parent >= 0)
        group_below[self.parent[nested_groups]] = nested_groups
        return group_below

    @cached_property
    def everything(self) -> np.ndarray:
        """[rows] whether a row is an item or lies above one, as all but ⊥ do."""
        return (self.item >= 0) | (self.below >= 0)

    def paths(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item's top cluster [...], and its rows from there down to its own [..., depth]."""
        path_rows = np.empty((*items.shape, self.depth), np.int64)
        row = self.row[items]
        for level in reversed(range(self.depth)):
            path_rows[..., level] = row
            group = self.group[row]
            row = self.parent[group]
        return self.top[group], path_rows

    def rows_of(self, groups: np.ndarray) -> np.ndarray:
        """The rows of these groups, end to end."""
        return ranges(self.start[groups], self.size[groups])

    def reaching(self, items: np.ndarray | None) -> np.ndarray:
        """[rows] whether a row is one of these items, or lies above one. None stands for all items."""
        if items is None:
            return self.everything
        _, path_rows = self.paths(items)
        is_on_a_path = np.zeros(len(self.item), bool)
        is_on_a_path[path_rows] = True
        return is_on_a_path

    def shard_offsets(self, workers: int) -> np.ndarray:
        """[workers + 1] each worker's first row, such that all get like shares of rows and events together.

        Shards are cut between top clusters, unless there is only one cluster.
        """
        rows = len(self.item)
        if self.clusters == 1:
            return np.arange(workers + 1) * rows // workers
        possible_cuts = np.append(self.start[self.top_groups], rows)
        events = self.events[self.top_groups].astype(np.float64)
        event_share_before = np.append(0, np.cumsum(events / max(events.sum(), 1)))
        cost_before = event_share_before + possible_cuts / rows
        ideal_costs = np.linspace(0, cost_before[-1], workers + 1)
        nearest = np.abs(cost_before - ideal_costs[:, None]).argmin(1)
        return possible_cuts[nearest]
