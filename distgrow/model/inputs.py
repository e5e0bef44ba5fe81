"""From events to the vectors that the encoder reads."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.data import event_codes
from distgrow.embedding.items import InputPaths
from distgrow.model.ops import Ops


class Inputs(nn.Module):
    """The input layer. Whatever the model knows of an event enters here."""

    def __init__(self, settings: ModelSettings, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.cluster_input = settings.cluster_input
        self.events: nn.Parameter | None = None
        if settings.event_features:
            self.events = nn.Parameter(torch.zeros(event_codes.CODES, settings.dim))

    def item_vectors(self, items: InputPaths, top_vectors: Tensor) -> Tensor:
        """[..., dim]: each item's own row plus the rows of the clusters above it."""
        return items.pooled(partial(self.ops.path_sums, top_vectors * self.cluster_input))

    def forward(self, items: InputPaths, top_vectors: Tensor, features: Mapping[str, Tensor]) -> Tensor:
        """[rows, length, dim]. `features` has the events' named columns, each [rows, length, ...]."""
        x = self.item_vectors(items, top_vectors)
        if self.events is None:
            return x
        for codes in features[event_codes.FEATURE].unbind(-1):
            x = x + F.embedding(codes, self.events).to(x.dtype)
        return x
