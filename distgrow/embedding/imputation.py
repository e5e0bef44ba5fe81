"""Rows for cold items, which have no training event, from the vectors that describe the items."""

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import chunk_slices, runs_within
from distgrow.distributed.transfer import upload
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.item_features import centred_features, mean_feature

_SHARPNESS = 10.0  # of the softmax over cosines
_MOST_SIBLINGS = 256  # that a cold item is compared with
_CHUNK_ITEMS = 4096  # whose descriptions are read at a time
_CHUNK_NUMBERS = 1 << 23  # of siblings' vectors that are held at a time


@torch.no_grad()
def impute(table: ShardedEmbedding, vectors: np.ndarray) -> None:
    """Give each cold item a weighted mean of the rows of the siblings whose `vectors` are most like its own.

    Training only ever pushed a cold item's row away from users, so that row says nothing about the item.
    """
    cold = _described_cold_rows(table, vectors)
    centre = mean_feature(vectors)
    start, size = table.held(table.tree.group[cold + table.row_start])
    numbers = np.minimum(size, _MOST_SIBLINGS) * max(vectors.shape[1], table.dim)
    for chunk in runs_within(numbers, _CHUNK_NUMBERS):
        siblings, is_real = _spread_siblings(start[chunk], size[chunk])
        _impute_rows(table, vectors, centre, cold[chunk], siblings, is_real)


def _described_cold_rows(table: ShardedEmbedding, vectors: np.ndarray) -> np.ndarray:
    """The shard's rows of the cold items whose vector is not all zeros."""
    own = slice(table.row_start, table.row_end)
    item = table.tree.item[own]
    cold = np.flatnonzero((item >= 0) & (table.tree.count[own] == 0))
    is_described = np.zeros(len(cold), bool)
    for chunk in chunk_slices(len(cold), _CHUNK_ITEMS):
        is_described[chunk] = vectors[item[cold[chunk]]].any(1)
    return cold[is_described]


def _spread_siblings(start: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced rows of each cluster, and which of them are not padding: [clusters, siblings]."""
    size = size[:, None]
    width = min(_MOST_SIBLINGS, int(size.max()))
    columns = np.arange(width) * np.maximum(size, width) // width
    return start[:, None] + np.minimum(columns, size - 1), columns < size


def _impute_rows(
    table: ShardedEmbedding,
    vectors: np.ndarray,
    centre: torch.Tensor,
    cold: np.ndarray,
    siblings: np.ndarray,
    is_real: np.ndarray,
) -> None:
    """Rows are counted from the shard's first. `cold` is [items], and the last two are [items, siblings]."""
    item = table.tree.item[table.row_start : table.row_end]
    count = table.tree.count[table.row_start : table.row_end]
    distinct_rows, places = np.unique(siblings, return_inverse=True)
    sibling_features = centred_features(vectors, item[distinct_rows], centre)
    is_warm_and_described = (count[distinct_rows] > 0) & sibling_features.any(1).numpy()
    is_usable = is_real & is_warm_and_described[places]

    cold_features = centred_features(vectors, item[cold], centre)
    cosines = torch.einsum("cd,csd->cs", cold_features, sibling_features[torch.from_numpy(places)])
    logits = (cosines * _SHARPNESS).masked_fill_(torch.from_numpy(~is_usable), -torch.inf)
    has_sibling = is_usable.any(1)
    shares = logits[has_sibling].softmax(1).to(table.device)
    _set_to_means(table, cold[has_sibling], siblings[has_sibling], shares)


def _set_to_means(table: ShardedEmbedding, rows: np.ndarray, siblings: np.ndarray, shares: Tensor) -> None:
    shard = table.shard
    written = upload(rows, table.device)
    read = upload(siblings, table.device)
    means = torch.einsum("cs,csd->cd", shares, shard.weight[read].float())
    shard.weight[written] = means.to(shard.weight.dtype)
    shard.bias[written] = (shares * shard.bias[read]).sum(1)
