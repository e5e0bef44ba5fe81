"""Dropout whose masks follow from each target's key."""

import numpy as np
import torch
from torch import Tensor, nn

from distgrow.catalog.team import upload
from distgrow.data import noise

_MASKS = 4096


class KeyedDropout(nn.Module):
    """Picks masks from a fixed pool: far faster than fresh bits on a CPU, and the same on any worker."""

    masks: Tensor

    def __init__(self, rate: float, dim: int) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("masks", (torch.rand(_MASKS, dim) >= rate) / (1 - rate), persistent=False)

    def forward(self, x: Tensor, keys: np.ndarray | None, site: int) -> Tensor:
        if keys is None or not self.rate:
            return x
        chosen = (noise.mix(keys.ravel(), 100 + site) % np.uint64(_MASKS)).astype(np.int64)
        return x * self.masks.to(x.dtype).index_select(0, upload(chosen, x.device)).view_as(x)
