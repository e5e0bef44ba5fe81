"""Items' and users' vectors, and each item's nearest neighbours, a chunk at a time."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import chunk_slices
from distgrow.data.histories import Histories
from distgrow.model.retrieval_model import RetrievalModel

_VECTORS_PER_CHUNK = 16384
_QUERIES_PER_CHUNK = 2048  # items that are compared with a chunk of vectors in one product


@torch.inference_mode()
def of_items(network: RetrievalModel) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk of the catalog, with its vectors [items, dim]."""
    for chunk in chunk_slices(len(network.tree.row), _VECTORS_PER_CHUNK):
        yield chunk, network.embed(np.arange(chunk.start, chunk.stop))


@torch.inference_mode()
def of_users(network: RetrievalModel, histories: Histories) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk of the histories, with its vectors [users, dim]."""
    for chunk in chunk_slices(len(histories), _VECTORS_PER_CHUNK):
        yield chunk, network.encode(histories[chunk])


@torch.inference_mode()
def nearest(
    network: RetrievalModel, items: np.ndarray, k: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each chunk of `items`, with its nearest other items [items, k] and their cosines. The search is exact.

    Where the catalog has fewer than k other items, −1 pads the neighbours.
    """
    for chunk in chunk_slices(len(items), _QUERIES_PER_CHUNK):
        neighbours, cosines = _search_catalog(network, items[chunk], k)
        yield items[chunk], neighbours.numpy(), cosines.numpy()


def _search_catalog(network: RetrievalModel, items: np.ndarray, k: int) -> tuple[Tensor, Tensor]:
    queries = F.normalize(network.embed(items))
    best_items = torch.full((len(items), k), -1)
    best_cosines = torch.full((len(items), k), -torch.inf)
    for chunk, vectors in of_items(network):
        cosines = queries @ F.normalize(vectors).T  # [items, chunk]
        in_chunk = np.flatnonzero((items >= chunk.start) & (items < chunk.stop))
        cosines[in_chunk, items[in_chunk] - chunk.start] = -torch.inf  # no item is its own neighbour

        # After the first few chunks most lists do not change, and top-k costs more than this test.
        improved = torch.nonzero(cosines.amax(1) > best_cosines[:, -1])[:, 0]
        new_cosines, columns = cosines[improved].topk(min(k, len(vectors)))
        merged_cosines = torch.cat([best_cosines[improved], new_cosines], dim=1)
        merged_items = torch.cat([best_items[improved], columns + chunk.start], dim=1)
        best_cosines[improved], order = merged_cosines.topk(k)
        best_items[improved] = merged_items.gather(1, order)
    best_items[best_cosines == -torch.inf] = -1
    return best_items, best_cosines
