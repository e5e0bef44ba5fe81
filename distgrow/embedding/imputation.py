"""Rows for items that have no event, from the vectors that describe them."""

import numpy as np
import torch

from distgrow.data.arrays import runs_within
from distgrow.distributed.transfer import upload
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.item_features import centred_features, mean_feature

_SHARPNESS = 10.0  # of the softmax over cosines
_LIKE = 256  # the most siblings that an item without events is compared with


@torch.no_grad()
def impute(table: ShardedEmbedding, vectors: np.ndarray) -> None:
    """An item with no event only ever lost in training. It takes the rows of the siblings most like it."""
    tree, centre, shard = table.tree, mean_feature(vectors), table.shard
    item, count = tree.item[table.row_start : table.row_end], tree.count[table.row_start : table.row_end]
    cold = np.flatnonzero((item >= 0) & (count == 0))
    cold = cold[
        np.concatenate([vectors[item[part]].any(1) for part in np.array_split(cold, len(cold) // 4096 + 1)])
    ]
    start, size = table.held(tree.group[cold + table.row_start])
    for some in runs_within(np.minimum(size, _LIKE) * max(vectors.shape[1], table.dim), 1 << 23):
        width = min(_LIKE, int(size[some].max()))
        columns = np.arange(width) * np.maximum(size[some, None], width) // width
        siblings = start[some, None] + np.minimum(columns, size[some, None] - 1)
        rows, places = np.unique(siblings, return_inverse=True)
        theirs = centred_features(vectors, item[rows], centre)
        usable = (columns < size[some, None]) & ((count[rows] > 0) & theirs.any(1).numpy())[places]
        likeness = torch.einsum(
            "cd,csd->cs",
            centred_features(vectors, item[cold[some]], centre),
            theirs[torch.from_numpy(places)],
        )
        has = usable.any(1)
        shares = (
            (likeness * _SHARPNESS)
            .masked_fill_(torch.from_numpy(~usable), -torch.inf)[has]
            .softmax(1)
            .to(table.device)
        )
        own, others = upload(cold[some][has], table.device), upload(siblings[has], table.device)
        shard.weight[own] = torch.einsum("cs,csd->cd", shares, shard.weight[others].float()).to(
            shard.weight.dtype
        )
        shard.bias[own] = (shares * shard.bias[others]).sum(1)
