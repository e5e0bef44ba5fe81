"""Dropout, the residual sum and a layer norm without weights, in one kernel.

The kernels take tensors [..., dim] as flat arrays of rows. An absent argument is an empty array, so that one
compiled kernel serves every case.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.jit.annotations import FloatArray, IntArray, RowArray
from distgrow.jit.compiling import parallel_kernel
from distgrow.jit.rows import rows_of
from distgrow.jit.simd import load, reduce_sum, store
from distgrow.model.dropout import Masks

_EPSILON = 1e-5  # as in `F.layer_norm`
_NO_MASK_IDS = np.empty(0, np.int64)


def add_norm(residual: Tensor | None, x: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
    """residual + dropout(x), and the layer norm of that sum. All are [..., dim]."""
    if torch.is_grad_enabled():
        return _AddNorm.apply(residual, x, masks)
    summed, normed, _ = _forward(residual, x, masks)
    return summed, normed


def _optional_rows(tensor: Tensor | None, like: RowArray) -> RowArray:
    if tensor is None:
        return like[:0]
    return rows_of(tensor.contiguous())


def _mask_arrays(masks: Masks | None, dim: int) -> tuple[RowArray, IntArray]:
    """The pool of dropout masks, and the one that each row takes [rows]."""
    if masks is None:
        return rows_of(torch.empty(1, dim)), _NO_MASK_IDS
    assert isinstance(masks.chosen, np.ndarray)
    return rows_of(masks.pool), masks.chosen


def _forward(residual: Tensor | None, x: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor, FloatArray]:
    """The sum, its layer norm, and each row's 1/σ, which the backward pass needs."""
    dim = x.shape[-1]
    x_rows = rows_of(x)
    mask_pool, mask_ids = _mask_arrays(masks, dim)
    summed = torch.empty_like(x)
    normed = torch.empty_like(x)
    inverse_std = np.empty(len(x_rows), np.float32)
    _forward_kernel(
        _optional_rows(residual, like=x_rows),
        x_rows,
        mask_pool,
        mask_ids,
        1 / dim,
        rows_of(summed),
        rows_of(normed),
        inverse_std,
    )
    return summed, normed, inverse_std


class _AddNorm(torch.autograd.Function):
    """`add_norm`, with its gradients with respect to `residual` and `x`."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor | None, x: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
        summed, normed, inverse_std = _forward(residual, x, masks)
        ctx.inverse_std = inverse_std
        ctx.masks = masks
        ctx.save_for_backward(normed)
        ctx.set_materialize_grads(False)  # a sum that nothing uses gets None, not a tensor of zeros
        return summed, normed

    @staticmethod
    def backward(
        ctx: Any, grad_summed: Tensor | None, grad_normed: Tensor
    ) -> tuple[Tensor | None, Tensor, None]:
        (normed,) = ctx.saved_tensors
        dim = normed.shape[-1]
        normed_rows = rows_of(normed)
        mask_pool, mask_ids = _mask_arrays(ctx.masks, dim)
        grad_residual = torch.empty_like(normed)
        # Without dropout the two gradients are equal.
        grad_x = grad_residual if ctx.masks is None else torch.empty_like(normed)
        _backward_kernel(
            _optional_rows(grad_summed, like=normed_rows),
            rows_of(grad_normed.contiguous()),
            mask_pool,
            mask_ids,
            1 / dim,
            normed_rows,
            ctx.inverse_std,
            rows_of(grad_residual),
            rows_of(grad_x),
        )
        if not ctx.needs_input_grad[0]:
            return None, grad_x, None
        return grad_residual, grad_x, None


@parallel_kernel
def _forward_kernel(
    residual: RowArray,
    x: RowArray,
    mask_pool: RowArray,
    mask_ids: IntArray,
    inverse_dim: float,
    summed: RowArray,
    normed: RowArray,
    inverse_std: FloatArray,
) -> None:
    """Fill `summed`, `normed` and `inverse_std` [rows]. `residual` and `mask_ids` may be empty."""
    for row in numba.prange(len(x)):
        dropped = load(x, row) * load(mask_pool, mask_ids[row]) if len(mask_ids) else load(x, row)
        total = dropped + load(residual, row) if len(residual) else dropped
        mean = reduce_sum(total) * np.float32(inverse_dim)
        centred = total - mean
        variance = reduce_sum(centred * centred) * np.float32(inverse_dim)
        inverse_std[row] = np.float32(1) / np.sqrt(variance + np.float32(_EPSILON))
        store(summed, row, total)
        store(normed, row, centred * inverse_std[row])


@parallel_kernel
def _backward_kernel(
    grad_summed: RowArray,
    grad_normed: RowArray,
    mask_pool: RowArray,
    mask_ids: IntArray,
    inverse_dim: float,
    normed: RowArray,
    inverse_std: FloatArray,
    grad_residual: RowArray,
    grad_x: RowArray,
) -> None:
    """Fill `grad_residual`, and with dropout `grad_x`. `grad_summed` and `mask_ids` may be empty."""
    for row in numba.prange(len(normed)):
        grad_y = load(grad_normed, row)
        y = load(normed, row)
        # The layer norm's gradient is (grad_y − mean(grad_y) − y·mean(grad_y·y)) / σ.
        centred = grad_y - reduce_sum(grad_y) * np.float32(inverse_dim)
        projection = reduce_sum(grad_y * y) * np.float32(inverse_dim)
        grad_norm = (centred - y * projection) * inverse_std[row]
        grad_total = grad_norm + load(grad_summed, row) if len(grad_summed) else grad_norm
        store(grad_residual, row, grad_total)
        if len(mask_ids):
            store(grad_x, row, grad_total * load(mask_pool, mask_ids[row]))
