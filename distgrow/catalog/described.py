"""What vectors that describe items add: to the partition, and to the rows of items that have no event."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.catalog.table import Table
from distgrow.catalog.team import Team, upload
from distgrow.data.arrays import runs_within

TRUST = 3.0  # events at which an item's co-occurrence counts as much as its description
_RIDGE = 0.05
_SHARPNESS = 10.0  # of the softmax over cosines
_LIKE = 256  # the most siblings that an item without events is compared with
_FITTED = 100_000  # items


def _features(vectors: np.ndarray, items: np.ndarray, centre: Tensor) -> Tensor:
    """Centred, since text embeddings share much of their direction. An item that has none gets zeros."""
    given = torch.from_numpy(vectors[items]).float()
    return F.normalize(given - centre) * given.any(1, keepdim=True)


def _centre(vectors: np.ndarray) -> Tensor:
    sample = torch.from_numpy(vectors[:: max(1, len(vectors) // _FITTED)].astype(np.float32))
    return sample.sum(0) / sample.any(1).sum().clamp_min(1)


class Blend:
    """A ridge regression predicts co-occurrence vectors from descriptions. Rare items lean on it most."""

    def __init__(
        self, vectors: np.ndarray, counts: np.ndarray, items: np.ndarray, factors: np.ndarray, team: Team
    ) -> None:
        """Every worker calls this, and the first one's items are learned from."""
        self._vectors, self._counts, self._centre = vectors, counts, _centre(vectors)
        every = max(1, len(items) // _FITTED)
        weight = self._trust(items[::every]).sqrt()
        x, y = (
            _features(vectors, items[::every], self._centre) * weight,
            torch.from_numpy(factors[::every]) * weight,
        )
        square = x.T @ x
        square.diagonal().add_(_RIDGE * square.diagonal().mean() + 1)
        self._map = team.gather(torch.linalg.solve(square, x.T @ y).contiguous())[0]

    def _trust(self, items: np.ndarray) -> Tensor:
        counts = torch.from_numpy(self._counts[items, None]).float()
        return counts / (counts + TRUST)

    def __call__(self, items: np.ndarray, factors: np.ndarray) -> np.ndarray:
        for at in range(0, len(items), 1 << 14):
            some, own = items[at : at + (1 << 14)], torch.from_numpy(factors[at : at + (1 << 14)])
            predicted = F.normalize(_features(self._vectors, some, self._centre) @ self._map)
            own.copy_(F.normalize(torch.lerp(predicted, own, self._trust(some).clamp_min(1e-3))))
        return factors


@torch.no_grad()
def impute(table: Table, vectors: np.ndarray) -> None:
    """An item with no event only ever lost in training. It takes the rows of the siblings most like it."""
    tree, centre, shard = table.tree, _centre(vectors), table.shard
    item, count = tree.item[table.low : table.high], tree.count[table.low : table.high]
    cold = np.flatnonzero((item >= 0) & (count == 0))
    cold = cold[
        np.concatenate([vectors[item[part]].any(1) for part in np.array_split(cold, len(cold) // 4096 + 1)])
    ]
    start, size = table.held(tree.group[cold + table.low])
    for some in runs_within(np.minimum(size, _LIKE) * max(vectors.shape[1], table.dim), 1 << 23):
        width = min(_LIKE, int(size[some].max()))
        columns = np.arange(width) * np.maximum(size[some, None], width) // width
        siblings = start[some, None] + np.minimum(columns, size[some, None] - 1)
        rows, places = np.unique(siblings, return_inverse=True)
        theirs = _features(vectors, item[rows], centre)
        usable = (columns < size[some, None]) & ((count[rows] > 0) & theirs.any(1).numpy())[places]
        likeness = torch.einsum(
            "cd,csd->cs", _features(vectors, item[cold[some]], centre), theirs[torch.from_numpy(places)]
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
