"""The contextual encoder: attention over the user's history, then self-attention over the candidates.

It knows nothing of the arrangement being judged, so a search runs it once for each list.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.distributed.transfer import upload
from distgrow.model.dropout import KeyedDropout
from distgrow.rerank.inputs import Padded
from distgrow.rerank.layers import Attention, PositionEmbedding, normed, perceptron
from distgrow.rerank.layout import Layout


@dataclass(frozen=True)
class Encoded:
    """Lists of candidates, as the denoiser and the evaluator read them."""

    x: Tensor  # [lists, candidates, dim] each candidate in its context
    item: Tensor  # [lists, candidates, dim] each candidate's own row of the table
    layout: Layout

    def __getitem__(self, which: Tensor | slice) -> Encoded:
        return Encoded(self.x[which], self.item[which], self.layout[which])


def table_rows(lists: Padded) -> np.ndarray:
    """[lists, candidates + 2 + events] the rows that the encoder reads: candidates, user, query, history."""
    # Padding repeats the user's row, so it touches no row that the list would not touch.
    events = np.where(lists.history >= 0, lists.history, lists.context[:, :1])
    return np.hstack([lists.item, lists.context, events])


class ContextualEncoder(nn.Module):
    """The layers that give each candidate a vector, from its list, its user and its query."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        model = settings.model
        dim = model.dim
        self.score = nn.Linear(1, dim, bias=False)
        self.rank = PositionEmbedding(settings.rerank.length, dim) if settings.rerank.use_rank else None
        self.history = Attention(dim, model.heads)
        self.match = nn.Linear(2 * dim, dim, bias=False)
        self.attentions = nn.ModuleList(Attention(dim, model.heads) for _ in range(model.layers))
        self.perceptrons = nn.ModuleList(perceptron(dim, dim) for _ in range(model.layers))
        self.dropout = KeyedDropout(model.dropout, dim)

    def _dropped(self, x: Tensor, keys: np.ndarray | None, site: int) -> Tensor:
        masks = self.dropout.masks(keys, site)
        return x if masks is None else masks.apply(x)

    def forward(self, vectors: Tensor, lists: Padded, keys: np.ndarray | None = None) -> Encoded:
        """`vectors` are those of `table_rows(lists)`. Dropout acts only when given `keys`."""
        device = vectors.device
        layout = lists.layout.to(device)
        # The user and the query lead the history, which is therefore never empty.
        item, history = vectors.tensor_split([len(layout.places)], 1)
        item = self._dropped(item, keys, 0)
        context = history[:, :2].sum(1, keepdim=True)
        is_real = upload(np.hstack([lists.context, lists.history]) >= 0, device)
        recalled = self.history(item, history, is_real)
        x = item + context + self.match(torch.cat([item * context, item * recalled], 2))
        x = x + self.score(upload(lists.score, device)[..., None])

        last_layer = len(self.attentions) - 1
        for layer, (attention, feed_forward) in enumerate(
            zip(self.attentions, self.perceptrons, strict=True)
        ):
            normed_x = normed(x)
            x = x + self._dropped(attention(normed_x, normed_x, layout.is_candidate), keys, 2 * layer + 1)
            # The rank joins after all attention, which would otherwise find the logged neighbours by it.
            if self.rank is not None and layer == last_layer:
                # A candidate that was not shown has no feedback to learn a rank from, so it takes the last.
                x = x + self.rank(layout.places.minimum(layout.shown[:, None] - 1))
            x = x + self._dropped(feed_forward(normed(x)), keys, 2 * layer + 2)
        return Encoded(normed(x), item, layout)
