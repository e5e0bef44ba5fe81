"""Items' and users' vectors, and each item's nearest, a stretch at a time."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import chunk_slices
from distgrow.data.histories import Histories
from distgrow.model.retrieval_model import RetrievalModel

_ASKED, _COMPARED = 2048, 16384  # items on each side of a product


@torch.inference_mode()
def of_items(network: RetrievalModel) -> Iterator[tuple[slice, Tensor]]:
    for some in chunk_slices(len(network.tree.row), _COMPARED):
        yield some, network.embed(np.arange(some.start, some.stop))


@torch.inference_mode()
def of_users(network: RetrievalModel, histories: Histories) -> Iterator[tuple[slice, Tensor]]:
    for some in chunk_slices(len(histories), _COMPARED):
        yield some, network.encode(histories[some])


@torch.inference_mode()
def nearest(
    network: RetrievalModel, items: np.ndarray, k: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Some of the items, the k others with the largest cosines, or −1, and those cosines. It is exact."""
    for asked in (items[some] for some in chunk_slices(len(items), _ASKED)):
        queries = F.normalize(network.embed(asked))
        scores, found = torch.full((len(asked), k), -torch.inf), torch.full((len(asked), k), -1)
        for some, vectors in of_items(network):
            cosines = queries @ F.normalize(vectors).T
            own = np.flatnonzero((asked >= some.start) & (asked < some.stop))
            cosines[own, asked[own] - some.start] = -torch.inf
            rows = torch.nonzero(cosines.amax(1) > scores[:, -1])[:, 0]  # later stretches seldom have better
            best, columns = cosines[rows].topk(min(k, len(vectors)))
            scores[rows], order = torch.cat([scores[rows], best], 1).topk(k)
            found[rows] = torch.cat([found[rows], columns + some.start], 1).gather(1, order)
        yield asked, found.masked_fill_(scores == -torch.inf, -1).numpy(), scores.numpy()
