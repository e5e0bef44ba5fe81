"""Where the table starts: each row as far from its cluster as co-occurrence puts it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import offsets_of, owners
from distgrow.partition.tree import Tree

_STRETCH = 1 << 14


def starting_vectors(tree: Tree, factors: np.ndarray) -> Tensor:
    """[rows + tops, width] in fp16. A cluster gets its mean less its parent's, and an item a unit vector
    from its cluster's mean, so that the input (the sum along a path) and every softmax start informed."""
    rows = len(tree.item)
    vectors = torch.zeros(rows + tree.tops, factors.shape[1])
    vectors.index_copy_(0, torch.from_numpy(tree.row).long(), torch.from_numpy(factors))
    mass = np.append(np.sqrt(tree.count + 1) * (tree.item >= 0), np.zeros(tree.tops, np.float32))
    above = np.where(tree.parent >= 0, tree.parent, rows + tree.top)
    for level in reversed(range(tree.depth)):
        groups = np.flatnonzero(tree.level == level)
        members, owner = tree.rows_of(groups), owners(tree.size[groups])
        mass[above[groups]] = np.bincount(owner, mass[members])
        shares = torch.from_numpy(mass[members] / mass[above[groups]][owner])
        starts = torch.from_numpy(offsets_of(tree.size[groups])[:-1])
        means = F.embedding_bag(
            torch.from_numpy(members), vectors, starts, mode="sum", per_sample_weights=shares
        )
        vectors[above[groups]] = means
    result = torch.empty_like(vectors, dtype=torch.float16)
    result[rows:] = vectors[rows:]
    for first in range(0, rows, _STRETCH):
        stretch = slice(first, min(rows, first + _STRETCH))
        offsets = vectors[stretch] - vectors.index_select(0, torch.from_numpy(above[tree.group[stretch]]))
        is_item = torch.from_numpy(tree.item[stretch, None] >= 0)
        result[stretch] = torch.where(is_item, F.normalize(offsets, eps=1e-3), offsets)
    return result
