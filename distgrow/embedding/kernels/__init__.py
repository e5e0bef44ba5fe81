"""The three operations on a shard's rows, each for torch and Numba. Triton has the last two in one.

With p = softmax(queries·weightᵀ + bias) over a block's rows, less the row that a query skips (−1 for none):

- `score(shard, request, blocks)` gives each query its log-sum-exp and Σ p·row, which is that sum's gradient
  with respect to the query. A query is in one block at most; one in none gets `MASKED` and zeros.
- `gradient(shard, request, blocks, lse, scale)` gives Σ scale·p·query for each row of the blocks, in order.
- `update(weight, moment, rows, gradient, step)` is Adagrad with one accumulator a row.
"""

import os
import shutil
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from distgrow.embedding.blocks import Blocks
from distgrow.partition.tree import Tree

# Beyond this many rows for each query, the matrix units repay the padding that they need.
NARROW = 1024


@dataclass(frozen=True)
class ScoreInputs:
    queries: Tensor  # [queries, dim], in the precision that matrix products may use
    skip: np.ndarray  # [queries]


@dataclass(frozen=True)
class Shard:
    weight: Tensor  # [rows, dim], fp32 or bf16
    bias: Tensor  # [rows], fixed
    accumulator: Tensor  # [rows]


@dataclass(frozen=True)
class SparseGrad:
    """All that a backward pass leaves for a shard: `gradient`'s arguments, and the look-ups' gradients."""

    request: ScoreInputs
    blocks: Blocks  # they cover the looked-up rows too
    lse: Tensor
    scale: Tensor
    looked_up: np.ndarray  # sorted rows, with repeats
    places: np.ndarray  # of each one's gradient in `direct`
    direct: Tensor


@dataclass(frozen=True)
class AdagradArgs:
    """row ← keep·row − lr·g/√(moment + floor), where g = unit·gradient and moment += mean(g²).

    In a step that is replayed, the numbers that change are tensors.

    A bf16 row is rounded at random, and so without bias: the 16 bits that are cut off first get
    `rounding_seed` + `DITHER`·(the number's place in the shard) added.
    `rounding_seed` must be drawn anew for each step.
    """

    lr: Any
    decay: Any
    grad_scale: Any
    floor: float
    rounding_seed: Any = 0


class Kernels(Protocol):
    def score(self, shard: Shard, request: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]: ...

    def gradient(
        self, shard: Shard, request: ScoreInputs, blocks: Blocks, lse: Tensor, scale: Tensor
    ) -> Tensor: ...

    def update(
        self, weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, step: AdagradArgs
    ) -> None: ...


def choose(name: str, device: torch.device, tree: Tree) -> str:
    """Resolve `auto`, by the rows that a query meets on average."""
    if name != "auto":
        return name
    if np.average(tree.size, weights=tree.events + 1) > NARROW:
        return "torch"
    if device.type == "cpu":
        return "numba"
    # Triton builds its launchers with a C compiler, and training must not need one.
    return "triton" if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) else "torch"


def load(name: str) -> Kernels:
    return cast(Kernels, import_module(f"{__name__}.with_{name}"))
