"""Sums and dot products over the rows on items' paths through the tree, without gathering those rows.

An item's path is its top cluster and then one row of the table at each level:

    top_vectors  [tops, dim]      the top clusters' vectors
    top_ids      [items]          each item's top cluster
    vectors      [rows, dim]      rows that were looked up in the table
    indices      [items, levels]  where in `vectors` each item's rows are

The kernels run on one thread, since items share rows and add to the same gradients.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.distributed.transfer import IndexArray
from distgrow.jit.annotations import FloatArray, IntArray, RowArray
from distgrow.jit.compiling import kernel
from distgrow.jit.rows import rows_of
from distgrow.jit.simd import load, reduce_sum, store, zero_vector


def path_sums(top_vectors: Tensor, top_ids: IndexArray, vectors: Tensor, indices: IndexArray) -> Tensor:
    """[items, dim]: the sum of the vectors on each item's path, in autocast's precision."""
    top_ids = np.array(top_ids, np.int64)
    indices = np.ascontiguousarray(indices)
    if torch.is_grad_enabled():
        return _PathSums.apply(top_vectors, top_ids, vectors, indices)
    return _sums_forward(top_vectors, top_ids, vectors, indices)


def path_logits(queries: Tensor, vectors: Tensor, indices: IndexArray) -> Tensor:
    """[items]: the sum over levels of each query [items, levels, dim] times the path's row at that level."""
    return _PathLogits.apply(queries.contiguous(), vectors, np.ascontiguousarray(indices))


def _sums_forward(top_vectors: Tensor, top_ids: IntArray, vectors: Tensor, indices: IntArray) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    out = torch.empty(len(top_ids), vectors.shape[1], dtype=dtype)
    _sums_forward_kernel(rows_of(top_vectors.detach()), top_ids, rows_of(vectors), indices, rows_of(out))
    return out


class _PathSums(torch.autograd.Function):
    """`path_sums`, with its gradients with respect to `top_vectors` and `vectors`."""

    @staticmethod
    def forward(
        ctx: Any, top_vectors: Tensor, top_ids: IntArray, vectors: Tensor, indices: IntArray
    ) -> Tensor:
        ctx.top_ids = top_ids
        ctx.indices = indices
        ctx.top_shape = top_vectors.shape
        ctx.vectors_shape = vectors.shape
        return _sums_forward(top_vectors, top_ids, vectors, indices)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, Tensor, None]:
        grad_top_vectors = torch.zeros(ctx.top_shape)
        grad_vectors = torch.zeros(ctx.vectors_shape)
        _sums_backward_kernel(
            rows_of(grad_out.contiguous()),
            ctx.top_ids,
            ctx.indices,
            rows_of(grad_top_vectors),
            rows_of(grad_vectors),
        )
        return grad_top_vectors, None, grad_vectors, None


class _PathLogits(torch.autograd.Function):
    """`path_logits`, with its gradients with respect to `queries` and `vectors`."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, vectors: Tensor, indices: IntArray) -> Tensor:
        ctx.save_for_backward(queries, vectors)
        ctx.indices = indices
        out = torch.empty(len(queries))
        _logits_forward_kernel(rows_of(queries), rows_of(vectors), indices, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, vectors = ctx.saved_tensors
        grad_queries = torch.empty_like(queries)
        grad_vectors = torch.zeros_like(vectors)
        _logits_backward_kernel(
            rows_of(queries),
            rows_of(vectors),
            ctx.indices,
            grad_out.contiguous().numpy(),
            rows_of(grad_queries),
            rows_of(grad_vectors),
        )
        return grad_queries, grad_vectors, None


@kernel
def _sums_forward_kernel(
    top_vectors: RowArray, top_ids: IntArray, vectors: RowArray, indices: IntArray, out: RowArray
) -> None:
    """Fill `out` [items, dim]."""
    for item in range(len(top_ids)):
        total = load(top_vectors, top_ids[item])
        for level in range(indices.shape[1]):
            total += load(vectors, indices[item, level])
        store(out, item, total)


@kernel
def _sums_backward_kernel(
    grad_out: RowArray,
    top_ids: IntArray,
    indices: IntArray,
    grad_top_vectors: RowArray,
    grad_vectors: RowArray,
) -> None:
    """Add each item's `grad_out` [items, dim] to the gradient of every vector on its path."""
    for item in range(len(top_ids)):
        grad = load(grad_out, item)
        top = top_ids[item]
        store(grad_top_vectors, top, load(grad_top_vectors, top) + grad)
        for level in range(indices.shape[1]):
            row = indices[item, level]
            store(grad_vectors, row, load(grad_vectors, row) + grad)


@kernel
def _logits_forward_kernel(queries: RowArray, vectors: RowArray, indices: IntArray, out: FloatArray) -> None:
    """Fill `out` [items]."""
    levels = indices.shape[1]
    for item in range(len(out)):
        products = zero_vector(vectors)
        for level in range(levels):
            products += load(queries, item * levels + level) * load(vectors, indices[item, level])
        out[item] = reduce_sum(products)


@kernel
def _logits_backward_kernel(
    queries: RowArray,
    vectors: RowArray,
    indices: IntArray,
    grad_out: FloatArray,
    grad_queries: RowArray,
    grad_vectors: RowArray,
) -> None:
    """Given `grad_out` [items], fill `grad_queries` and add to `grad_vectors`."""
    levels = indices.shape[1]
    for item in range(len(grad_out)):
        for level in range(levels):
            query = item * levels + level
            row = indices[item, level]
            store(grad_queries, query, load(vectors, row) * grad_out[item])
            store(grad_vectors, row, load(grad_vectors, row) + load(queries, query) * grad_out[item])
