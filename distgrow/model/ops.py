"""The operations between the network's matrix products, in either of their two implementations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from distgrow.distributed.transfer import IndexArray
from distgrow.model import plain
from distgrow.model.dropout import Masks

Mask = TypeVar("Mask")  # what `attention_mask` gives `attend`


@dataclass(frozen=True)
class Ops(Generic[Mask]):
    """One implementation of the functions that `plain` defines. Unlike a module, it can be pickled."""

    path_sums: Callable[[Tensor, IndexArray, Tensor, IndexArray], Tensor]
    path_logits: Callable[[Tensor, Tensor, IndexArray], Tensor]
    add_norm: Callable[[Tensor | None, Tensor, Masks | None], tuple[Tensor, Tensor]]
    attention_mask: Callable[[IndexArray, Tensor], Mask]
    attend: Callable[[Tensor, Tensor, Mask, int], Tensor]


def plain_ops() -> Ops[Tensor]:
    """In torch, for any device."""
    return Ops(plain.path_sums, plain.path_logits, plain.add_norm, plain.attention_mask, plain.attend)


def fused_ops() -> Ops[np.ndarray]:
    """In Numba, for a CPU. They take only the indices of a step that is planned on the host."""
    from distgrow.model import fused  # a GPU's machine may lack Numba

    return Ops(fused.path_sums, fused.path_logits, fused.add_norm, fused.attention_mask, fused.attend)
