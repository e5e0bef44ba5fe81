"""Dropout whose masks follow from each target's key."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from distgrow.data import noise

_MASKS = 4096


@dataclass(frozen=True)
class Masks:
    pool: Tensor  # [masks, dim]
    chosen: np.ndarray  # [positions]


class KeyedDropout(nn.Module):
    """Picks masks from a fixed pool: far faster than fresh bits on a CPU, and the same on any worker."""

    pool: Tensor

    def __init__(self, rate: float, dim: int) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("pool", (torch.rand(_MASKS, dim) >= rate) / (1 - rate), persistent=False)

    def masks(self, keys: np.ndarray | None, site: int) -> Masks | None:
        if keys is None or not self.rate:
            return None
        return Masks(self.pool, (noise.mix(keys.ravel(), 100 + site) % np.uint64(_MASKS)).astype(np.int64))
