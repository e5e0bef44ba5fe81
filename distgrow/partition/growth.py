"""The tree of a catalog that has gained items. Old items stay put, and new ones join their company."""

from dataclasses import replace

import numpy as np

from distgrow.data import noise
from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, owners, runs_within
from distgrow.data.histories import Histories
from distgrow.partition.tree import Tree

_ROUNDS = 3  # a new item that only meets other new ones follows them
_REACH = 3  # events
_COMPARED = 1 << 17  # old items, at most, among which a described one looks for its like


def placed(
    cluster: np.ndarray, recent: Histories, counts: np.ndarray, vectors: np.ndarray | None, tree: Tree
) -> np.ndarray:
    """Fill in the item cluster, as a group of `tree`, where `cluster` is −1."""
    cluster, fresh = cluster.copy(), cluster < 0
    item, other = _meetings(recent, fresh)
    for _ in range(_ROUNDS):
        usable = (cluster[item] < 0) & (cluster[other] >= 0)
        keys, pair = np.unique(
            item[usable].astype(np.int64) << 32 | cluster[other[usable]], return_inverse=True
        )
        # Meeting a popular item says little, and a busy cluster meets everything.
        votes = np.bincount(pair, (counts[other[usable]] + 1.0) ** -0.5) / np.sqrt(
            tree.size[keys & 0xFFFFFFFF]
        )
        order = np.argsort(votes, kind="stable")
        cluster[keys[order] >> 32] = keys[order] & 0xFFFFFFFF  # the last to be written has the most
    if vectors is not None:
        _by_likeness(cluster, fresh, vectors)
    alone, leaves = np.flatnonzero(cluster < 0), np.flatnonzero(tree.level == tree.depth - 1)
    cluster[alone] = leaves[noise.mix(alone, 0) % np.uint64(len(leaves))]
    return cluster


def _meetings(recent: Histories, fresh: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    found = [np.empty((2, 0), np.int32)]
    for some in (recent[users] for users in runs_within(recent.lengths, CHUNK_SIZE)):
        events, user = some.events(), owners(some.lengths)
        at = np.flatnonzero(fresh[events])
        for step in (*range(-_REACH, 0), *range(1, _REACH + 1)):
            near = (at + step).clip(0, len(events) - 1)
            found.append(np.stack([events[at], events[near]])[:, user[at] == user[near]])
    item, other = np.concatenate(found, 1)
    return item, other


def _by_likeness(cluster: np.ndarray, fresh: np.ndarray, vectors: np.ndarray) -> None:
    old, alone = np.flatnonzero(~fresh), np.flatnonzero(cluster < 0)
    old = old[:: -(-len(old) // _COMPARED)]
    old, alone = (items[vectors[items].any(1)] for items in (old, alone))
    known = vectors[old].astype(np.float32)
    for some in chunk_slices(len(alone) if len(old) else 0, 256):
        cluster[alone[some]] = cluster[old[(vectors[alone[some]].astype(np.float32) @ known.T).argmax(1)]]


def grown(tree: Tree, number: np.ndarray, cluster: np.ndarray, counts: np.ndarray) -> tuple[Tree, np.ndarray]:
    """The new tree, and each of its rows' old row, or −1. `number` has the old items' new numbers."""
    fresh = np.setdiff1d(np.arange(len(cluster), dtype=np.int32), number, assume_unique=True)
    fresh = fresh[np.argsort(cluster[fresh], kind="stable")]
    before = tree.start[cluster[fresh] + 1] - int(tree.item[-1] < 0)  # a ⊥ stays its cluster's last row
    item = np.insert(np.where(tree.item >= 0, number[tree.item], -1).astype(np.int32), before, fresh)
    source = np.insert(np.arange(len(tree.item), dtype=np.int32), before, -1)
    start = tree.start + np.searchsorted(cluster[fresh], np.arange(len(tree.start)))
    parent = np.where(tree.parent >= 0, tree.parent + np.searchsorted(before, tree.parent, side="right"), -1)
    count = np.where(item >= 0, counts[item], 0).astype(np.float32)
    for level in reversed(range(1, tree.depth)):
        count[parent[tree.level == level]] = np.add.reduceat(count, start[:-1])[tree.level == level]
    return replace(tree, start=start, parent=parent, item=item, count=count), source
