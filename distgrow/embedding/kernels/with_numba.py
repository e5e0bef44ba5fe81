"""The kernels as loops over ragged blocks, each finished while it is in cache: CPUs and narrow clusters."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import AdagradArgs, ScoreInputs, Shard, SparseGrad
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.constants import MASKED
from distgrow.jit.simd import (
    STRIDE,
    load,
    prefetch,
    rows_of,
    store,
    store_dithered,
    total,
    zeros,
)
from distgrow.jit.softmax import Array, combine, exponentiate, logits_of

_QUERIES = 32  # whose probabilities are held at a time


def _inputs(shard: Shard, request: ScoreInputs, blocks: Blocks) -> tuple[Any, ...]:
    """The last is where each thread's blocks begin: reading a row costs about as much as three queries."""
    cost, parts = offsets_of(blocks.size * (blocks.count + 3)), torch.get_num_threads()
    shares = np.searchsorted(cost, np.arange(parts + 1) * cost[-1] // parts)
    floats = rows_of(shard.weight), shard.bias.numpy(), rows_of(request.queries)
    work = np.stack([blocks.start, blocks.size, blocks.first, blocks.count], 1)
    return *floats, request.skip, work, blocks.order, shares


def _rule(step: AdagradArgs, dim: int) -> Array:
    return np.array(
        [step.lr * step.grad_scale, step.decay, step.grad_scale**2 / dim, step.floor, step.rounding_seed],
        np.float32,
    )


def score(shard: Shard, request: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
    lse, mean = torch.full((len(request.skip),), MASKED), torch.empty(request.queries.shape)
    if blocks.count.sum() < len(mean):
        mean.zero_()
    _score(*_inputs(shard, request, blocks), lse.numpy(), rows_of(mean))
    return lse, mean


def gradient(shard: Shard, request: ScoreInputs, blocks: Blocks, lse: Tensor, scale: Tensor) -> Tensor:
    slots = offsets_of(blocks.size)
    result = torch.empty(slots[-1], shard.weight.shape[1])
    _gradient(*_inputs(shard, request, blocks), lse.numpy(), scale.numpy(), slots, rows_of(result))
    return result


def update(
    weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, step: AdagradArgs
) -> None:
    _update(rows_of(weight), accumulator.numpy(), rows, rows_of(gradient), _rule(step, weight.shape[1]))


def fused_backward_update(shard: Shard, touched: SparseGrad, step: AdagradArgs) -> None:
    """`gradient` and `update` in one pass, a block at a time."""
    inputs, dim = _inputs(shard, touched.request, touched.blocks), shard.weight.shape[1]
    shares = inputs[-1]
    room = rows_of(torch.empty(len(shares) - 1, touched.blocks.size.max(initial=1), dim))
    _descend(
        *inputs,
        touched.lse.numpy(),
        touched.scale.numpy(),
        room.reshape(len(shares) - 1, -1),
        np.searchsorted(touched.looked_up, np.append(touched.blocks.start, len(shard.weight))),
        touched.looked_up,
        touched.places,
        rows_of(touched.direct),
        shard.accumulator.numpy(),
        _rule(step, dim),
    )


@numba.njit(**HELPER)
def _score_blocks(
    weight: Array,
    bias: Array,
    queries: Array,
    skip: Array,
    work: Array,
    order: Array,
    lse: Array,
    mean: Array,
) -> None:
    for b in range(len(work)):
        low, size, first, count = work[b]
        p, ahead = np.empty(size + STRIDE, np.float32), work[min(b + 1, len(work) - 1), 0]
        for place in range(first, first + count):
            q = order[place]
            peak = logits_of(load(queries, q), weight, bias, low, size, skip[q], p)
            mass = exponentiate(p, size, peak, p)
            lse[q] = peak + np.log(mass)
            store(mean, q, combine(p, weight, low, size, ahead) * (np.float32(1) / mass))
            ahead = -1


@parallel_kernel
def _score(
    weight: Array,
    bias: Array,
    queries: Array,
    skip: Array,
    work: Array,
    order: Array,
    shares: Array,
    lse: Array,
    mean: Array,
) -> None:
    for part in numba.prange(len(shares) - 1):
        _score_blocks(weight, bias, queries, skip, work[shares[part] : shares[part + 1]], order, lse, mean)


@numba.njit(**HELPER)
def _block_gradient(
    weight: Array,
    bias: Array,
    queries: Array,
    skip: Array,
    block: Array,
    order: Array,
    lse: Array,
    scale: Array,
    result: Array,
) -> None:
    low, size, first, count = block
    p = np.empty((min(count, _QUERIES), size + STRIDE), np.float32)
    for done in range(0, max(count, 1), _QUERIES):
        held = min(_QUERIES, count - done)
        for n in range(held):
            q, own = order[first + done + n], p[n]
            logits_of(load(queries, q), weight, bias, low, size, skip[q], own)
            exponentiate(own, size, lse[q], own)
            for r in range(0, size, STRIDE):
                store(own, r, load(own, r) * scale[q])
        for r in range(0, size, 2):  # two rows share each query's load; an odd one out is done twice
            other = min(r + 1, size - 1)
            one = load(result, r) if done else zeros(result)
            two = load(result, other) if done else zeros(result)
            for n in range(held):
                query = load(queries, order[first + done + n])
                one += query * p[n, r]
                two += query * p[n, other]
            store(result, r, one)
            store(result, other, two)


@parallel_kernel
def _gradient(
    weight: Array,
    bias: Array,
    queries: Array,
    skip: Array,
    work: Array,
    order: Array,
    shares: Array,
    lse: Array,
    scale: Array,
    slots: Array,
    result: Array,
) -> None:
    for part in numba.prange(len(shares) - 1):
        for b in range(shares[part], shares[part + 1]):
            _block_gradient(weight, bias, queries, skip, work[b], order, lse, scale, result[slots[b] :])


@numba.njit(**INLINE)
def _update_row(weight: Array, accumulator: Array, row: int, g: Any, rule: Array) -> None:
    accumulator[row] += total(g * g) * rule[2]
    new = load(weight, row) * rule[1] - g * (rule[0] / np.sqrt(accumulator[row] + rule[3]))
    store_dithered(weight, row, new, np.int64(rule[4]))


@parallel_kernel
def _update(weight: Array, accumulator: Array, rows: Array, gradient: Array, rule: Array) -> None:
    for slot in numba.prange(len(rows)):
        _update_row(weight, accumulator, rows[slot], load(gradient, slot), rule)


@parallel_kernel
def _descend(
    weight: Array,
    bias: Array,
    queries: Array,
    skip: Array,
    work: Array,
    order: Array,
    shares: Array,
    lse: Array,
    scale: Array,
    rooms: Array,
    lookups: Array,
    looked_up: Array,
    places: Array,
    direct: Array,
    accumulator: Array,
    rule: Array,
) -> None:
    for part in numba.prange(len(shares) - 1):
        for b in range(shares[part], shares[part + 1]):
            room, low, ahead = rooms[part], work[b, 0], work[min(b + 1, len(work) - 1), 0]
            _block_gradient(weight, bias, queries, skip, work[b], order, lse, scale, room)
            for n in range(lookups[b], lookups[b + 1]):
                store(room, looked_up[n] - low, load(room, looked_up[n] - low) + load(direct, places[n]))
            for r in range(work[b, 1]):
                prefetch(weight, ahead + r)
                _update_row(weight, accumulator, low + r, load(room, r), rule)
