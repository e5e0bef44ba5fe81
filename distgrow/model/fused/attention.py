"""Causal attention with rotary positions (RoPE), in one kernel.

A sequence may hold several users' events, each user's in a segment of its own. Only the pairs of positions
within a segment are visited, so short histories cost little. The backward pass recomputes the attention
weights.

The kernels take tensors as flat arrays of rows that are `width` wide:

    qkv      [batch, length, 3, heads, width]   queries, keys and values
    rope     [positions, 2, width]              RoPE's cosines and signed sines
    out      [batch, outputs, heads, width]     for the last `outputs` positions
    scratch  [threads][4, length, width]        one head's rotated keys, its values, and the gradients of both
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.distributed.transfer import IndexArray
from distgrow.jit.annotations import IntArray, RowArray, Vector
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.rows import rows_of
from distgrow.jit.simd import VECTOR_WIDTH, load, reduce_sum, store, swap_pairs, zero_vector
from distgrow.jit.softmax import NO_ROW, compute_logits, exp_and_sum, weighted_sum

# The directions of a rotation. Its gradient is the rotation back.
_FORWARD = 1.0
_BACKWARD = -1.0


def attention_mask(segments: IndexArray, like: Tensor) -> IntArray:
    """What `attend` takes in place of a mask: the segments' ids [batch, length] themselves."""
    return np.array(segments, np.int64)


def attend(qkv: Tensor, rope: Tensor, segments: IntArray, outputs: int) -> Tensor:
    """[batch, length, 3, heads, width] → [batch, outputs, heads·width], for the last `outputs` positions."""
    if torch.is_grad_enabled():
        return _Attention.apply(qkv, rope, segments, outputs)
    return _forward(qkv, rope, segments, outputs)


def _new_scratch(qkv: Tensor) -> RowArray:
    batch, length, _, _, width = qkv.shape
    threads = min(batch, torch.get_num_threads())
    return rows_of(torch.empty(threads, 4 * length, width)).reshape(threads, -1)


def _forward(qkv: Tensor, rope: Tensor, segments: IntArray, outputs: int) -> Tensor:
    batch, _, _, heads, width = qkv.shape
    out = qkv.new_empty(batch, outputs, heads, width)
    _forward_kernel(rows_of(qkv), rows_of(rope), segments, heads, _new_scratch(qkv), outputs, rows_of(out))
    return out.flatten(2)


class _Attention(torch.autograd.Function):
    """`attend`, with its gradient with respect to `qkv`."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rope: Tensor, segments: IntArray, outputs: int) -> Tensor:
        assert outputs == qkv.shape[1], "training has a target at every position"
        ctx.save_for_backward(qkv, rope)
        ctx.segments = segments
        return _forward(qkv, rope, segments, outputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None, None]:
        qkv, rope = ctx.saved_tensors
        heads, width = qkv.shape[3:]
        grad_qkv = torch.empty_like(qkv)
        _backward_kernel(
            rows_of(qkv),
            rows_of(rope),
            ctx.segments,
            heads,
            _new_scratch(qkv),
            rows_of(grad_out.contiguous().view(-1, width)),
            rows_of(grad_qkv),
        )
        return grad_qkv, None, None, None


@numba.njit(**INLINE)
def _rotate(x: Vector, rope: RowArray, position: int, direction: float) -> Vector:
    cos = load(rope, 2 * position)
    sin = load(rope, 2 * position + 1)
    return x * cos + swap_pairs(x) * sin * direction


@numba.njit(**INLINE)
def _query_row(sequence: int, position: int, head: int, length: int, heads: int) -> int:
    """In `qkv`. The key is `heads` rows further on, and the value as many again."""
    return (sequence * length + position) * 3 * heads + head


@numba.njit(**INLINE)
def _cache_key_and_value(
    qkv: RowArray, query_row: int, heads: int, rope: RowArray, position: int, scratch: RowArray, length: int
) -> None:
    key = load(qkv, query_row + heads)
    store(scratch, position, _rotate(key, rope, position, _FORWARD))
    value = load(qkv, query_row + 2 * heads)
    store(scratch, length + position, value)


@parallel_kernel
def _forward_kernel(
    qkv: RowArray,
    rope: RowArray,
    segments: IntArray,
    heads: int,
    scratch: RowArray,
    outputs: int,
    out: RowArray,
) -> None:
    """Fill `out`. Each thread takes a range of the batch's sequences."""
    threads = len(scratch)
    for thread in numba.prange(threads):
        _forward_thread(qkv, rope, segments, heads, scratch[thread], outputs, out, np.int64(thread), threads)


@numba.njit(**HELPER)
def _forward_thread(
    qkv: RowArray,
    rope: RowArray,
    segments: IntArray,
    heads: int,
    scratch: RowArray,
    outputs: int,
    out: RowArray,
    thread: int,
    threads: int,
) -> None:
    batch, length = segments.shape
    values_start = length  # in `scratch`
    first_output = length - outputs
    weights = np.empty(length + VECTOR_WIDTH, np.float32)  # logits first, then their exponentials
    no_bias = np.zeros(length, np.float32)
    for sequence in range(thread * batch // threads, (thread + 1) * batch // threads):
        for head in range(heads):
            segment_start = 0
            for position in range(length):
                query_row = _query_row(sequence, position, head, length, heads)
                _cache_key_and_value(qkv, query_row, heads, rope, position, scratch, length)
                if segments[sequence, position] != segments[sequence, segment_start]:
                    segment_start = position
                if position < first_output:
                    continue
                visible = position + 1 - segment_start
                query = _rotate(load(qkv, query_row), rope, position, _FORWARD)
                max_logit = compute_logits(query, scratch, no_bias, segment_start, visible, NO_ROW, weights)
                sum_exp = exp_and_sum(weights, visible, max_logit, weights)
                attended = weighted_sum(weights, scratch, values_start + segment_start, visible, NO_ROW)
                out_row = (sequence * outputs + position - first_output) * heads + head
                store(out, out_row, attended * (np.float32(1) / sum_exp))


@parallel_kernel
def _backward_kernel(
    qkv: RowArray,
    rope: RowArray,
    segments: IntArray,
    heads: int,
    scratch: RowArray,
    grad_out: RowArray,
    grad_qkv: RowArray,
) -> None:
    """Fill `grad_qkv`, given `grad_out` [batch, length, heads, width]."""
    threads = len(scratch)
    for thread in numba.prange(threads):
        _backward_thread(
            qkv, rope, segments, heads, scratch[thread], grad_out, grad_qkv, np.int64(thread), threads
        )


@numba.njit(**HELPER)
def _backward_thread(
    qkv: RowArray,
    rope: RowArray,
    segments: IntArray,
    heads: int,
    scratch: RowArray,
    grad_out: RowArray,
    grad_qkv: RowArray,
    thread: int,
    threads: int,
) -> None:
    """With p = softmax(logits) and grad_p[j] = grad_out·value[j]: grad_logits = p·(grad_p − Σ p·grad_p)."""
    batch, length = segments.shape
    # In `scratch`, after the keys.
    values_start = length
    grad_keys_start = 2 * length
    grad_values_start = 3 * length
    weights = np.empty(length + VECTOR_WIDTH, np.float32)  # p, before it is normalised
    grad_p = np.empty(length + VECTOR_WIDTH, np.float32)
    no_bias = np.zeros(2 * length, np.float32)
    for sequence in range(thread * batch // threads, (thread + 1) * batch // threads):
        for head in range(heads):
            segment_start = 0
            for position in range(length):
                query_row = _query_row(sequence, position, head, length, heads)
                _cache_key_and_value(qkv, query_row, heads, rope, position, scratch, length)
                store(scratch, grad_keys_start + position, 0.0)
                store(scratch, grad_values_start + position, 0.0)
                if segments[sequence, position] != segments[sequence, segment_start]:
                    segment_start = position
                visible = position + 1 - segment_start
                query = _rotate(load(qkv, query_row), rope, position, _FORWARD)
                grad = load(grad_out, (sequence * length + position) * heads + head)

                max_logit = compute_logits(query, scratch, no_bias, segment_start, visible, NO_ROW, weights)
                sum_exp = exp_and_sum(weights, visible, max_logit, weights)
                compute_logits(grad, scratch, no_bias, values_start + segment_start, visible, NO_ROW, grad_p)
                store(grad_p, visible, 0.0)  # the padding must add nothing to the sum below
                normaliser = np.float32(1) / sum_exp
                products = zero_vector(weights)
                for j in range(0, visible, VECTOR_WIDTH):
                    products += load(weights, j) * load(grad_p, j)
                mean_grad_p = reduce_sum(products) * normaliser

                grad_query = zero_vector(scratch)
                for j in range(visible):
                    key_position = segment_start + j
                    p = weights[j] * normaliser
                    grad_logit = p * (grad_p[j] - mean_grad_p)
                    grad_query += load(scratch, key_position) * grad_logit
                    grad_key_row = grad_keys_start + key_position
                    store(scratch, grad_key_row, load(scratch, grad_key_row) + query * grad_logit)
                    grad_value_row = grad_values_start + key_position
                    store(scratch, grad_value_row, load(scratch, grad_value_row) + grad * p)
                store(grad_qkv, query_row, _rotate(grad_query, rope, position, _BACKWARD))

            # A key's and a value's gradients are whole only after the last query that sees them.
            for position in range(length):
                query_row = _query_row(sequence, position, head, length, heads)
                grad_key = load(scratch, grad_keys_start + position)
                store(grad_qkv, query_row + heads, _rotate(grad_key, rope, position, _BACKWARD))
                grad_value = load(scratch, grad_values_start + position)
                store(grad_qkv, query_row + 2 * heads, grad_value)
