"""From events to the vectors that the encoder reads."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.embedding.items import InputPaths
from distgrow.model.ops import Ops


class Inputs(nn.Module):
    """The input layer. Whatever the model knows of an event enters here."""

    def __init__(self, settings: ModelSettings, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.cluster_input = settings.cluster_input

    def item_vectors(self, items: InputPaths, top_vectors: Tensor) -> Tensor:
        """[..., dim]: each item's own row plus the rows of the clusters above it."""
        return items.pooled(partial(self.ops.path_sums, top_vectors * self.cluster_input))

    def forward(self, items: InputPaths, top_vectors: Tensor, features: Mapping[str, Tensor]) -> Tensor:
        """[rows, length, dim]. `features` has the events' named columns, each [rows, length, ...]."""
        return self.item_vectors(items, top_vectors)
