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
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.dropout import KeyedDropout
from distgrow.rerank.inputs import Padded
from distgrow.rerank.layers import Attention, PositionEmbedding, normed, perceptron
from distgrow.rerank.layout import Layout


@dataclass(frozen=True)
class Encoded:
    x: Tensor  # [lists, candidates, dim]
    item: Tensor  # [lists, candidates, dim] each one's own row
    layout: Layout

    def __getitem__(self, which: Tensor | slice) -> Encoded:
        return Encoded(self.x[which], self.item[which], self.layout[which])


class ContextualEncoder(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        model, rerank = settings.model, settings.rerank
        dim, layers = model.dim, range(model.layers)
        self.score = nn.Linear(1, dim, bias=False)
        self.rank = PositionEmbedding(rerank.length, dim) if rerank.use_rank else None
        self.history, self.match = Attention(dim, model.heads), nn.Linear(2 * dim, dim, bias=False)
        self.attentions = nn.ModuleList(Attention(dim, model.heads) for _ in layers)
        self.perceptrons = nn.ModuleList(perceptron(dim, dim) for _ in layers)
        self.dropout = KeyedDropout(model.dropout, dim)

    def _dropped(self, x: Tensor, keys: np.ndarray | None, site: int) -> Tensor:
        masks = self.dropout.masks(keys, site)
        return x if masks is None else x * masks.pool[upload(masks.chosen, x.device)].view_as(x)

    def forward(self, table: ShardedEmbedding, lists: Padded, keys: np.ndarray | None = None) -> Encoded:
        """A collective. Dropout acts when given `keys`."""
        device, layout = table.device, lists.layout.to(table.device)
        events = np.where(lists.history >= 0, lists.history, lists.context[:, :1])
        vectors, places = table.lookup(np.hstack([lists.item, lists.context, events]))
        rows = vectors.index_select(0, upload(places.ravel(), device)).unflatten(0, places.shape)
        item, past = rows.tensor_split([len(layout.places)], 1)
        item, context = self._dropped(item, keys, 0), past[:, :2].sum(1, keepdim=True)
        # The user and the query lead the history, which is therefore never empty.
        recalled = self.history(item, past, upload(np.hstack([lists.context, lists.history]) >= 0, device))
        x = item + context + self.match(torch.cat([item * context, item * recalled], 2))
        x = x + self.score(upload(lists.score, device)[..., None])
        for layer, (attention, feed) in enumerate(zip(self.attentions, self.perceptrons, strict=True)):
            level = normed(x)
            x = x + self._dropped(attention(level, level, layout.is_candidate), keys, 2 * layer + 1)
            # The rank joins after all attention, which would otherwise find the logged neighbours by it.
            # A waiting candidate has no feedback to learn a rank from, so it takes the last shown one's.
            if self.rank is not None and feed is self.perceptrons[-1]:
                x = x + self.rank(layout.places.minimum(layout.shown[:, None] - 1))
            x = x + self._dropped(feed(normed(x)), keys, 2 * layer + 2)
        return Encoded(normed(x), item, layout)
