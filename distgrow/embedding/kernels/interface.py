"""What the kernels take, and the operations that the torch and Numba backends provide."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from distgrow.embedding.blocks import Blocks


@dataclass(frozen=True)
class Shard:
    """One worker's rows of the table, with their optimizer state. Kernels number the rows from 0."""

    weight: Tensor  # [rows, dim] fp32 or bf16
    bias: Tensor  # [rows] added to the rows' logits, and never trained
    accumulator: Tensor  # [rows] Adagrad's sum of mean squared gradients


@dataclass(frozen=True)
class ScoreInputs:
    """The queries that a shard scores in one step."""

    queries: Tensor  # [queries, dim] in the precision that matrix products may use
    skip: np.ndarray  # [queries] a row that is left out of the query's softmax, or a negative number


@dataclass(frozen=True)
class SparseGrad:
    """A shard's gradient after a backward pass, in a form that is far smaller than the shard.

    It has two parts: the scoring's, as the arguments of `Kernels.gradient`, and the look-ups'.
    """

    inputs: ScoreInputs
    blocks: Blocks  # sorted by row. They cover the looked-up rows too
    lse: Tensor  # [queries] what `Kernels.score` returned
    grad_lse: Tensor  # [queries]
    lookup_rows: np.ndarray  # [look-ups] sorted, with repeats
    lookup_positions: np.ndarray  # [look-ups] where in `grad_lookups` each one's gradient is
    grad_lookups: Tensor  # [look-ups, dim]


@dataclass(frozen=True)
class AdagradArgs:
    """The numbers of one step of row-wise Adagrad:

        g            = grad_scale · gradient
        accumulator += mean(g²)
        row          = decay · row − lr · g / √(accumulator + floor)

    A bf16 row is rounded stochastically, so that small steps add up without bias. Before a number's lower 16
    bits are cut off, (rounding_seed + `DITHER` · its flat index in the shard) mod 2¹⁶ is added to them.
    `rounding_seed` must be drawn anew for each step.

    In a step that is replayed as a CUDA graph, the numbers that change are scalar tensors on the device.
    """

    lr: float | Tensor
    decay: float | Tensor
    grad_scale: float | Tensor
    floor: float
    rounding_seed: float | Tensor = 0  # a whole number below 2¹⁶


class Kernels(Protocol):
    """The operations on a shard's rows, as the modules `with_torch` and `with_numba` provide them.

    Below, p = softmax(query·weightᵀ + bias) over the rows of a query's block, without the row that it skips.
    """

    def score(self, shard: Shard, inputs: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each query's log-sum-exp [queries], and its mean row Σ p·row [queries, dim].

        The mean row is the gradient of the log-sum-exp with respect to the query. A query is in one block at
        most, and one that is in none gets `MASKED` and zeros.
        """
        ...

    def gradient(
        self, shard: Shard, inputs: ScoreInputs, blocks: Blocks, lse: Tensor, grad_lse: Tensor
    ) -> Tensor:
        """Σ grad_lse·p·query over the queries of each row's block: [rows, dim], for `blocks.rows()`."""
        ...

    def update(
        self, weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, args: AdagradArgs
    ) -> None:
        """Take an Adagrad step in place. `rows` are distinct, and `gradient` [rows, dim] is theirs."""
        ...


class FusedKernels(Kernels, Protocol):
    """Kernels that can also update the rows without storing their gradient, as `with_numba` does."""

    def fused_backward_update(self, shard: Shard, grad: SparseGrad, args: AdagradArgs) -> None:
        """`gradient`, plus the look-ups' gradients, and then `update`: all in one pass over the blocks."""
        ...
