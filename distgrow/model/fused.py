"""`plain`'s functions for CPUs, each one pass of Numba over its tensors, forward and backward.

Attention visits only the pairs of positions that can see each other, so short histories cost little.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.kernels.lanes import STRIDE, load, rows_of, store, swap_pairs, total, zeros
from distgrow.catalog.kernels.vectors import (
    HELPER,
    INLINE,
    KERNEL,
    Array,
    combine,
    exponentiate,
    logits_of,
    threads,
)
from distgrow.model.dropout import Masks

_NONE = np.empty(0, np.int64)


def add_norm(stream: Tensor | None, change: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        return _AddNorm.apply(stream, change, masks)
    return _normalised(stream, change, masks)[:2]


def visibility(user: np.ndarray, like: Tensor) -> Any:
    threads()
    return user.astype(np.int64)


def attend(qkv: Tensor, turns: Tensor, visible: Any, wanted: int) -> Tensor:
    return (_Attend.apply if torch.is_grad_enabled() else _attended)(qkv, turns, visible, wanted)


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


@numba.njit(parallel=True, **KERNEL)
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


@numba.njit(parallel=True, **KERNEL)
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


def _attention(qkv: Tensor, turns: Tensor, user: Array) -> tuple[Any, ...]:
    """The kernels' common arguments. Each thread gets room for a row's keys, values and their gradients."""
    parts = min(len(user), torch.get_num_threads())
    room = rows_of(torch.empty(parts, 4 * qkv.shape[1], qkv.shape[4])).reshape(parts, -1)
    return rows_of(qkv), rows_of(turns), user, qkv.shape[3], room


def _attended(qkv: Tensor, turns: Tensor, user: Array, wanted: int) -> Tensor:
    out = qkv.new_empty(len(qkv), wanted, *qkv.shape[3:])
    _attend(*_attention(qkv, turns, user), wanted, rows_of(out))
    return out.flatten(2)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turns: Tensor, user: Array, wanted: int) -> Tensor:
        assert wanted == qkv.shape[1], "training has a target at every position"
        ctx.save_for_backward(qkv, turns)
        ctx.user = user
        return _attended(qkv, turns, user, wanted)

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor, None, None, None]:
        qkv, turns = ctx.saved_tensors
        of_qkv, given = torch.empty_like(qkv), rows_of(of_out.contiguous().view(-1, qkv.shape[4]))
        _attend_gradient(*_attention(qkv, turns, ctx.user), given, rows_of(of_qkv))
        return of_qkv, None, None, None


@numba.njit(**INLINE)
def _turn(x: Any, turns: Array, position: int, direction: float) -> Any:
    return x * load(turns, 2 * position) + swap_pairs(x) * load(turns, 2 * position + 1) * direction


@numba.njit(**HELPER)
def _attend_rows(
    qkv: Array,
    turns: Array,
    user: Array,
    heads: int,
    room: Array,
    wanted: int,
    out: Array,
    part: int,
    parts: int,
) -> None:
    """`room` holds a row's keys and then its values."""
    length = user.shape[1]
    p, no_bias = np.empty(length + STRIDE, np.float32), np.zeros(length, np.float32)
    for row in range(part * len(user) // parts, (part + 1) * len(user) // parts):
        for head in range(heads):
            first = np.int64(0)
            for i in range(length):
                at = (row * length + i) * 3 * heads + head
                store(room, i, _turn(load(qkv, at + heads), turns, i, 1.0))
                store(room, length + i, load(qkv, at + 2 * heads))
                first = first if user[row, i] == user[row, first] else i
                if i >= length - wanted:
                    query, size = _turn(load(qkv, at), turns, i, 1.0), i + 1 - first
                    mass = exponentiate(p, size, logits_of(query, room, no_bias, first, size, -1, p), p)
                    mean = combine(p, room, length + first, size, -1) * (np.float32(1) / mass)
                    store(out, ((row + 1) * wanted + i - length) * heads + head, mean)


@numba.njit(parallel=True, **KERNEL)
def _attend(qkv: Array, turns: Array, user: Array, heads: int, room: Array, wanted: int, out: Array) -> None:
    for part in numba.prange(len(room)):
        _attend_rows(qkv, turns, user, heads, room[part], wanted, out, np.int64(part), len(room))


@numba.njit(**HELPER)
def _gradient_rows(
    qkv: Array, turns: Array, user: Array, heads: int, room: Array,
    of_out: Array, of_qkv: Array, part: int, parts: int,
) -> None:  # fmt: skip
    """`room` holds a row's keys, its values, and then the gradients of both."""
    length = user.shape[1]
    p, of_p = np.empty(length + STRIDE, np.float32), np.empty(length + STRIDE, np.float32)
    no_bias = np.zeros(2 * length, np.float32)
    for row in range(part * len(user) // parts, (part + 1) * len(user) // parts):
        for head in range(heads):
            first = np.int64(0)
            for i in range(length):
                at = (row * length + i) * 3 * heads + head
                store(room, i, _turn(load(qkv, at + heads), turns, i, 1.0))
                store(room, length + i, load(qkv, at + 2 * heads))
                store(room, 2 * length + i, 0.0)
                store(room, 3 * length + i, 0.0)
                first = first if user[row, i] == user[row, first] else i
                query, size = _turn(load(qkv, at), turns, i, 1.0), i + 1 - first
                g = load(of_out, (row * length + i) * heads + head)
                mass = exponentiate(p, size, logits_of(query, room, no_bias, first, size, -1, p), p)
                logits_of(g, room, no_bias, length + first, size, -1, of_p)
                store(of_p, size, 0.0)
                sums, share = zeros(p), np.float32(1) / mass
                for j in range(0, size, STRIDE):
                    sums += load(p, j) * load(of_p, j)
                of_query, mean = zeros(room), total(sums) * share
                for j in range(size):
                    key, weight = first + j, p[j] * share
                    of_logit = weight * (of_p[j] - mean)
                    of_query += load(room, key) * of_logit
                    store(room, 2 * length + key, load(room, 2 * length + key) + query * of_logit)
                    store(room, 3 * length + key, load(room, 3 * length + key) + g * weight)
                store(of_qkv, at, _turn(of_query, turns, i, -1.0))
            for i in range(length):
                at = (row * length + i) * 3 * heads + head
                store(of_qkv, at + heads, _turn(load(room, 2 * length + i), turns, i, -1.0))
                store(of_qkv, at + 2 * heads, load(room, 3 * length + i))


@numba.njit(parallel=True, **KERNEL)
def _attend_gradient(
    qkv: Array, turns: Array, user: Array, heads: int, room: Array, of_out: Array, of_qkv: Array
) -> None:
    for part in numba.prange(len(room)):
        _gradient_rows(qkv, turns, user, heads, room[part], of_out, of_qkv, np.int64(part), len(room))
