"""Dropout whose masks follow from each position's key."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distgrow.distributed.transfer import IndexArray, upload

_POOL_BITS = 12
_POOL_SIZE = 1 << _POOL_BITS
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # times 2⁶⁴


@dataclass(frozen=True)
class Masks:
    """A dropout mask for each position, as a row of a pool."""

    pool: Tensor  # [masks, dim], scaled to a mean of one
    chosen: IndexArray  # [positions]

    def apply(self, x: Tensor) -> Tensor:
        """`x` [..., dim] after dropout."""
        masks = self.pool.to(x.dtype).index_select(0, upload(self.chosen, x.device))
        return x * masks.view_as(x)


class KeyedDropout(nn.Module):
    """Dropout that picks masks from a fixed pool, by hashing each position's key.

    On a CPU that is far faster than drawing fresh bits, and a position gets the same mask on any worker.
    """

    pool: Tensor

    def __init__(self, rate: float, dim: int) -> None:
        super().__init__()
        self.rate = rate
        is_kept = torch.rand(_POOL_SIZE, dim) >= rate
        self.register_buffer("pool", is_kept.float() / (1 - rate), persistent=False)

    def masks(self, keys: IndexArray | None, site: int) -> Masks | None:
        """For the place in the network that is numbered `site`. With no `keys` there is no dropout."""
        if keys is None or not self.rate:
            return None
        # Multiply-shift hashing, with an odd factor for each site.
        factor = pow(_GOLDEN_RATIO, site + 1, 2**63)
        highest_bits = (keys.ravel() * factor) >> (64 - _POOL_BITS)
        return Masks(self.pool, highest_bits & (_POOL_SIZE - 1))
