"""Dropout whose masks follow from each target's key."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distgrow.distributed.transfer import IndexArray

_BITS = 12  # of a mask's number
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Masks:
    pool: Tensor  # [masks, dim]
    chosen: IndexArray  # [positions]


class KeyedDropout(nn.Module):
    """Picks masks from a fixed pool: far faster than fresh bits on a CPU, and the same on any worker."""

    pool: Tensor

    def __init__(self, rate: float, dim: int) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("pool", (torch.rand(2**_BITS, dim) >= rate) / (1 - rate), persistent=False)

    def masks(self, keys: IndexArray | None, site: int) -> Masks | None:
        if keys is None or not self.rate:
            return None
        # Multiply-shift hashing, with an odd factor for each site.
        return Masks(self.pool, keys.ravel() * (pow(_GOLDEN, site + 1, 2**63)) >> 64 - _BITS & 2**_BITS - 1)
