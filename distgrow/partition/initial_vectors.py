"""Where the table starts: each row as far from its cluster as the items' vectors put it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import chunk_slices, offsets_of, owners
from distgrow.partition.tree import Tree

_CHUNK_ROWS = 1 << 14


def initial_vectors(tree: Tree, item_vectors: np.ndarray) -> Tensor:
    """[items, width] → fp16 [rows + tops, width]: a vector for each row, and then for each top cluster.

    A top cluster gets its items' mean, a nested cluster its mean less its parent's, and an item the unit
    vector that points to it from its cluster's mean. So the encoder's input, which is the sum along a path,
    and the softmax at every level start out informed.
    """
    rows = len(tree.item)
    # [groups] the node above each group: a row, or a top cluster numbered after the rows.
    node_above = np.where(tree.parent >= 0, tree.parent, rows + tree.top)
    means = _node_means(tree, item_vectors, node_above)
    result = torch.empty_like(means, dtype=torch.float16)
    result[rows:] = means[rows:]
    for chunk in chunk_slices(rows, _CHUNK_ROWS):
        parents = torch.from_numpy(node_above[tree.group[chunk]])
        differences = means[chunk] - means.index_select(0, parents)
        is_item = torch.from_numpy(tree.item[chunk, None] >= 0)
        result[chunk] = torch.where(is_item, F.normalize(differences, eps=1e-3), differences)
    return result


def _node_means(tree: Tree, item_vectors: np.ndarray, node_above: np.ndarray) -> Tensor:
    """[rows + tops, width] the mean of the items at or below each node, weighted by their k-means mass."""
    means = torch.zeros(len(tree.item) + tree.tops, item_vectors.shape[1])
    means.index_copy_(0, torch.from_numpy(tree.row).long(), torch.from_numpy(item_vectors))
    row_mass = np.where(tree.item >= 0, np.sqrt(tree.count + 1), 0)
    mass = np.append(row_mass, np.zeros(tree.tops, np.float32))
    for level in reversed(range(tree.depth)):
        groups = np.flatnonzero(tree.level == level)
        parents = node_above[groups]
        children = tree.rows_of(groups)
        group_of_child = owners(tree.size[groups])
        mass[parents] = np.bincount(group_of_child, mass[children])
        weights = mass[children] / mass[parents][group_of_child]
        means[parents] = F.embedding_bag(
            torch.from_numpy(children),
            means,
            offsets=torch.from_numpy(offsets_of(tree.size[groups])[:-1]),
            mode="sum",
            per_sample_weights=torch.from_numpy(weights),
        )
    return means
