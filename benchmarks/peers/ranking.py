"""Exact top-10 from a sequence model's embeddings: a cheap stand-in for a peer's recommend call."""

import math
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.peers.protocol import K

BLOCK = 256
USERS_PER_BATCH = 128


class Catalog:
    """The items that a model knows. Item `ids[row]` is in that row of the model's table."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self._order = np.argsort(ids)
        self._sorted = ids[self._order]

    def rows(self, history: np.ndarray) -> np.ndarray:
        """Return the rows of the history's items, without those that the model does not know."""
        places = np.searchsorted(self._sorted, history).clip(max=len(self.ids) - 1)
        return self._order[places[self._sorted[places] == history]]


def left_pad(sequences: list[np.ndarray], length: int, padding: int) -> torch.Tensor:
    """Stack the last `length` entries of each sequence."""
    padded = np.full((len(sequences), length), padding)
    for row, sequence in zip(padded, sequences, strict=True):
        row[max(0, length - len(sequence)) :] = sequence[-length:]
    return torch.from_numpy(padded)


@torch.no_grad()
def top_items(
    histories: list[np.ndarray],
    catalog: Catalog,
    table: torch.Tensor,
    encode: Callable[[list[np.ndarray]], torch.Tensor],
) -> np.ndarray:
    """Rank unseen items by dot product. `encode` turns histories of table rows into query vectors."""
    blocks = max(K, math.ceil(len(table) / BLOCK))
    buffer = np.full((USERS_PER_BATCH, blocks * BLOCK), -np.inf, np.float32)
    top = []
    for start in range(0, len(histories), USERS_PER_BATCH):
        seen = [catalog.rows(history) for history in histories[start : start + USERS_PER_BATCH]]
        scores = buffer[: len(seen)]
        np.matmul(encode(seen).numpy(), table.detach().numpy().T, out=scores[:, : len(table)])
        for row, rows in zip(scores, seen, strict=True):
            row[rows] = -np.inf
        # The best K items lie in the K blocks with the highest maxima, and maxima are cheaper than top-k.
        flat = torch.from_numpy(scores)
        best_blocks = flat.view(len(seen), blocks, BLOCK).amax(2).topk(K).indices
        candidates = (best_blocks[:, :, None] * BLOCK + torch.arange(BLOCK)).flatten(1)
        top.append(candidates.gather(1, flat.gather(1, candidates).topk(K).indices))
    return catalog.ids[torch.cat(top).numpy()]
