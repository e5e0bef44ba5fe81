"""Dropout, the residual sum and the layer norm."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.jit.compiling import parallel_kernel
from distgrow.jit.simd import load, rows_of, store, total
from distgrow.jit.softmax import Array
from distgrow.model.dropout import Masks

_NONE = np.empty(0, np.int64)


def add_norm(stream: Tensor | None, change: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        return _AddNorm.apply(stream, change, masks)
    return _normalised(stream, change, masks)[:2]


def _optional(tensor: Tensor | None, otherwise: Array) -> Array:
    """An absent tensor is an empty array, so that one compiled kernel serves every case."""
    return otherwise[:0] if tensor is None else rows_of(tensor.contiguous())


def _dropout(masks: Masks | None, like: Tensor) -> tuple[Array, Array]:
    if masks is None:
        return rows_of(torch.empty(1, like.shape[-1])), _NONE
    return rows_of(masks.pool), masks.chosen


def _normalised(stream: Tensor | None, change: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor, Array]:
    changes, summed, normed = rows_of(change), torch.empty_like(change), torch.empty_like(change)
    scales, inputs = np.empty(len(changes), np.float32), (_optional(stream, changes), changes)
    _norm(*inputs, *_dropout(masks, change), 1 / change.shape[-1], rows_of(summed), rows_of(normed), scales)
    return summed, normed, scales


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor | None, change: Tensor, masks: Masks | None
    ) -> tuple[Tensor, Tensor]:
        summed, normed, ctx.scales = _normalised(stream, change, masks)
        ctx.masks = masks
        ctx.save_for_backward(normed)
        ctx.set_materialize_grads(False)
        return summed, normed

    @staticmethod
    def backward(ctx: Any, of_summed: Tensor | None, of_normed: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (normed,) = ctx.saved_tensors
        rows, of_stream = rows_of(normed), torch.empty_like(normed)
        of_change = of_stream if ctx.masks is None else torch.empty_like(normed)
        _norm_gradient(
            _optional(of_summed, rows), rows_of(of_normed.contiguous()), *_dropout(ctx.masks, normed),
            1 / normed.shape[-1], rows, ctx.scales, rows_of(of_stream), rows_of(of_change),
        )  # fmt: skip
        return of_stream if ctx.needs_input_grad[0] else None, of_change, None


@parallel_kernel
def _norm(
    stream: Array, change: Array, pool: Array, chosen: Array, share: float,
    summed: Array, normed: Array, scales: Array,
) -> None:  # fmt: skip
    for n in numba.prange(len(change)):
        kept = load(change, n) * load(pool, chosen[n]) if len(chosen) else load(change, n)
        x = kept + load(stream, n) if len(stream) else kept
        centred = x - total(x) * np.float32(share)
        scales[n] = np.float32(1) / np.sqrt(total(centred * centred) * np.float32(share) + np.float32(1e-5))
        store(summed, n, x)
        store(normed, n, centred * scales[n])


@parallel_kernel
def _norm_gradient(
    of_summed: Array, of_normed: Array, pool: Array, chosen: Array, share: float,
    normed: Array, scales: Array, of_stream: Array, of_change: Array,
) -> None:  # fmt: skip
    for n in numba.prange(len(normed)):
        g, y = load(of_normed, n), load(normed, n)
        through = (g - total(g) * np.float32(share) - y * (total(g * y) * np.float32(share))) * scales[n]
        both = through + load(of_summed, n) if len(of_summed) else through
        store(of_stream, n, both)
        if len(chosen):
            store(of_change, n, both * load(pool, chosen[n]))
