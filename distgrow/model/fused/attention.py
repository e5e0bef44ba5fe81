"""RoPE and attention. Only positions that see each other are visited, so short histories cost little."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.simd import STRIDE, load, rows_of, store, swap_pairs, total, zeros
from distgrow.jit.softmax import Array, combine, exponentiate, logits_of


def visibility(user: np.ndarray, like: Tensor) -> Any:
    return user.astype(np.int64)


def attend(qkv: Tensor, turns: Tensor, visible: Any, wanted: int) -> Tensor:
    return (_Attend.apply if torch.is_grad_enabled() else _attended)(qkv, turns, visible, wanted)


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


@numba.njit(**INLINE)
def _hold(qkv: Array, at: int, heads: int, turns: Array, position: int, room: Array, length: int) -> None:
    """Put the turned key and the value that go with the query `at` into `room`."""
    store(room, position, _turn(load(qkv, at + heads), turns, position, 1.0))
    store(room, length + position, load(qkv, at + 2 * heads))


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
            first = 0
            for i in range(length):
                at = (row * length + i) * 3 * heads + head
                _hold(qkv, at, heads, turns, i, room, length)
                first = first if user[row, i] == user[row, first] else i
                if i >= length - wanted:
                    query, size = _turn(load(qkv, at), turns, i, 1.0), i + 1 - first
                    mass = exponentiate(p, size, logits_of(query, room, no_bias, first, size, -1, p), p)
                    mean = combine(p, room, length + first, size, -1) * (np.float32(1) / mass)
                    store(out, ((row + 1) * wanted + i - length) * heads + head, mean)


@parallel_kernel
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
            first = 0
            for i in range(length):
                at = (row * length + i) * 3 * heads + head
                _hold(qkv, at, heads, turns, i, room, length)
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


@parallel_kernel
def _attend_gradient(
    qkv: Array, turns: Array, user: Array, heads: int, room: Array, of_out: Array, of_qkv: Array
) -> None:
    for part in numba.prange(len(room)):
        _gradient_rows(qkv, turns, user, heads, room[part], of_out, of_qkv, np.int64(part), len(room))
