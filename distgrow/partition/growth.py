"""The tree of a catalog that has gained items. Old items keep their clusters, and new ones join them.

A cluster is named here by its group in the old tree.
"""

from dataclasses import replace

import numpy as np

from distgrow.data import noise
from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, offsets_of, owners, runs_within
from distgrow.data.histories import Histories
from distgrow.partition.tree import Tree

_VOTING_ROUNDS = 3  # a new item whose neighbours are all new follows them in a later round
_NEIGHBOUR_OFFSETS = (-3, -2, -1, 1, 2, 3)  # events, in a user's history
_MAX_COMPARED = 1 << 17  # old items, among which a new one looks for the most similar features
_COMPARED_AT_ONCE = 256  # new items


def assign_new_items(
    cluster: np.ndarray, recent: Histories, counts: np.ndarray, features: np.ndarray | None, tree: Tree
) -> np.ndarray:
    """Every item's cluster, given `cluster` [items], which is −1 for the new ones.

    A new item joins its neighbours in the `recent` histories. Failing that, it joins the old item with the
    most similar `features`, and failing that a random cluster. `counts` [items] has the items' events.
    """
    is_new = cluster < 0
    cluster = cluster.copy()
    _assign_by_neighbours(cluster, is_new, recent, counts, tree)
    if features is not None:
        _assign_by_features(cluster, is_new, features)
    unassigned = np.flatnonzero(cluster < 0)
    all_clusters = np.flatnonzero(tree.level == tree.depth - 1)
    cluster[unassigned] = all_clusters[noise.mix(unassigned, 0) % np.uint64(len(all_clusters))]
    return cluster


def _assign_by_neighbours(
    cluster: np.ndarray, is_new: np.ndarray, recent: Histories, counts: np.ndarray, tree: Tree
) -> None:
    """Each neighbour of a new item votes for its own cluster. Fills in `cluster`."""
    item, neighbour = _neighbour_pairs(recent, is_new)
    for _ in range(_VOTING_ROUNDS):
        can_vote = (cluster[item] < 0) & (cluster[neighbour] >= 0)
        voters = neighbour[can_vote]
        vote_keys = (item[can_vote].astype(np.int64) << 32) | cluster[voters]
        keys, key_of_vote = np.unique(vote_keys, return_inverse=True)
        key_item = keys >> 32
        key_cluster = keys & 0xFFFFFFFF
        # A popular neighbour says little, and a large cluster is everything's neighbour.
        votes = np.bincount(key_of_vote, (counts[voters] + 1.0) ** -0.5)
        votes = votes / np.sqrt(tree.size[key_cluster])
        rising = np.argsort(votes, kind="stable")
        cluster[key_item[rising]] = key_cluster[rising]  # the last to be written has the most votes


def _neighbour_pairs(recent: Histories, is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a new item and the item of a nearby event of the same user. Both are [pairs]."""
    items = [np.empty(0, np.int32)]
    neighbours = [np.empty(0, np.int32)]
    for users in runs_within(recent.lengths, CHUNK_SIZE):
        histories = recent[users]
        events = histories.events()
        user_of_event = owners(histories.lengths)
        positions = np.flatnonzero(is_new[events])
        for offset in _NEIGHBOUR_OFFSETS:
            nearby = (positions + offset).clip(0, len(events) - 1)
            same_user = user_of_event[positions] == user_of_event[nearby]
            items.append(events[positions[same_user]])
            neighbours.append(events[nearby[same_user]])
    return np.concatenate(items), np.concatenate(neighbours)


def _assign_by_features(cluster: np.ndarray, is_new: np.ndarray, features: np.ndarray) -> None:
    """An item that has features but no cluster joins the most similar old item. Fills in `cluster`."""
    old = np.flatnonzero(~is_new)
    stride = -(-len(old) // _MAX_COMPARED)
    old = old[::stride]
    old = old[features[old].any(1)]
    if len(old) == 0:
        return
    old_features = features[old].astype(np.float32)
    unassigned = np.flatnonzero(cluster < 0)
    unassigned = unassigned[features[unassigned].any(1)]
    for chunk in chunk_slices(len(unassigned), _COMPARED_AT_ONCE):
        items = unassigned[chunk]
        similarity = features[items].astype(np.float32) @ old_features.T
        cluster[items] = cluster[old[similarity.argmax(1)]]


def without_items(tree: Tree, is_removed: np.ndarray) -> tuple[Tree, np.ndarray]:
    """The tree without the items in a mask [items], and each of its rows' old row.

    A cluster keeps its first row, so none is left empty.
    """
    is_kept = (tree.item < 0) | ~is_removed[tree.item]
    is_kept[tree.start[:-1]] = True
    new_row = offsets_of(is_kept)
    parent = np.where(tree.parent >= 0, new_row[tree.parent], -1)
    smaller = replace(
        tree, start=new_row[tree.start], parent=parent, item=tree.item[is_kept], count=tree.count[is_kept]
    )
    return smaller, np.flatnonzero(is_kept)


def extend_tree(
    tree: Tree, renumbered: np.ndarray, cluster: np.ndarray, counts: np.ndarray
) -> tuple[Tree, np.ndarray]:
    """The tree with the new items at their clusters' ends, and each of its rows' old row [rows], or −1.

    `renumbered` [old items] has the old items' new numbers. `cluster` and `counts` are [items].
    """
    old_item = np.where(tree.item >= 0, renumbered[tree.item], -1).astype(np.int32)
    new_items = np.setdiff1d(np.arange(len(cluster), dtype=np.int32), old_item)
    new_items = new_items[np.argsort(cluster[new_items], kind="stable")]
    insert_at = tree.start[cluster[new_items] + 1]
    has_negative_rows = tree.item[-1] < 0
    if has_negative_rows:
        insert_at -= 1  # a ⊥ stays its cluster's last row

    item = np.insert(old_item, insert_at, new_items)
    old_row = np.insert(np.arange(len(tree.item), dtype=np.int32), insert_at, -1)
    # A row moves on by the number of items that are inserted before it.
    start = tree.start + np.searchsorted(cluster[new_items], np.arange(len(tree.start)))
    moved_parent = tree.parent + np.searchsorted(insert_at, tree.parent, side="right")
    parent = np.where(tree.parent >= 0, moved_parent, -1)

    count = np.where(item >= 0, counts[item], 0).astype(np.float32)
    for level in reversed(range(1, tree.depth)):
        group_events = np.add.reduceat(count, start[:-1])
        at_level = tree.level == level
        count[parent[at_level]] = group_events[at_level]
    return replace(tree, start=start, parent=parent, item=item, count=count), old_row
