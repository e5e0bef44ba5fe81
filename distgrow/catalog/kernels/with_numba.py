"""The kernels as loops over ragged blocks, each finished while it is in cache: CPUs and narrow clusters."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.blocks import MASKED, Blocks
from distgrow.catalog.kernels import Request, RowStep, Shard
from distgrow.catalog.kernels.lanes import STRIDE, load, rows_of, store, total, zeros
from distgrow.catalog.kernels.vectors import HELPER, KERNEL, Array, combine, exponentiate, logits_of, threads
from distgrow.data.arrays import offsets_of

_QUERIES = 32  # whose probabilities are held at a time


def _inputs(shard: Shard, request: Request, blocks: Blocks) -> tuple[Any, ...]:
    """The last is where each thread's blocks begin: reading a row costs about as much as three queries."""
    cost = offsets_of(blocks.size * (blocks.count + 3))
    shares = np.searchsorted(cost, np.linspace(0, cost[-1], threads() + 1))
    floats = rows_of(shard.weight), shard.bias.numpy(), rows_of(request.queries)
    work = np.stack([blocks.start, blocks.size, blocks.first, blocks.count], 1)
    return *floats, request.skip, work, blocks.order, shares


def score(shard: Shard, request: Request, blocks: Blocks) -> tuple[Tensor, Tensor]:
    lse, mean = torch.full((len(request.skip),), MASKED), torch.zeros(request.queries.shape)
    _score(*_inputs(shard, request, blocks), lse.numpy(), rows_of(mean))
    return lse, mean


def gradient(shard: Shard, request: Request, blocks: Blocks, lse: Tensor, scale: Tensor) -> Tensor:
    slots = offsets_of(blocks.size)
    result = torch.empty(slots[-1], shard.weight.shape[1])
    _gradient(*_inputs(shard, request, blocks), lse.numpy(), scale.numpy(), slots, rows_of(result))
    return result


def update(weight: Tensor, moment: Tensor, rows: np.ndarray, gradient: Tensor, step: RowStep) -> None:
    numbers = np.array(
        [step.lr * step.unit, step.keep, step.unit**2 / weight.shape[1], step.floor], np.float32
    )
    _update(rows_of(weight), moment.numpy(), rows, rows_of(gradient), *numbers)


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
    for low, size, first, count in work:
        p = np.empty(size + STRIDE, np.float32)
        for place in range(first, first + count):
            q = order[place]
            peak = logits_of(load(queries, q), weight, bias, low, size, skip[q], p)
            mass = exponentiate(p, size, peak, p)
            lse[q] = peak + np.log(mass)
            store(mean, q, combine(p, weight, low, size) * (np.float32(1) / mass))


@numba.njit(parallel=True, **KERNEL)
def _score(
    weight: Array, bias: Array, queries: Array, skip: Array, work: Array, order: Array, shares: Array,
    lse: Array, mean: Array,
) -> None:  # fmt: skip
    for part in numba.prange(len(shares) - 1):
        _score_blocks(weight, bias, queries, skip, work[shares[part] : shares[part + 1]], order, lse, mean)


@numba.njit(**HELPER)
def _gradient_blocks(
    weight: Array, bias: Array, queries: Array, skip: Array, work: Array, order: Array,
    lse: Array, scale: Array, slot: int, result: Array,
) -> None:  # fmt: skip
    for low, size, first, count in work:
        p = np.empty((min(count, _QUERIES), size + STRIDE), np.float32)
        for done in range(0, max(count, 1), _QUERIES):
            held = min(_QUERIES, count - done)
            for n in range(held):
                q, own = order[first + done + n], p[n]
                logits_of(load(queries, q), weight, bias, low, size, skip[q], own)
                exponentiate(own, size, lse[q], own)
                for r in range(0, size, STRIDE):
                    store(own, r, load(own, r) * scale[q])
            for r in range(size):
                row = load(result, slot + r) if done else zeros(result)
                for n in range(held):
                    row += load(queries, order[first + done + n]) * p[n, r]
                store(result, slot + r, row)
        slot += size


@numba.njit(parallel=True, **KERNEL)
def _gradient(
    weight: Array, bias: Array, queries: Array, skip: Array, work: Array, order: Array, shares: Array,
    lse: Array, scale: Array, slots: Array, result: Array,
) -> None:  # fmt: skip
    for part in numba.prange(len(shares) - 1):
        mine, slot = work[shares[part] : shares[part + 1]], slots[shares[part]]
        _gradient_blocks(weight, bias, queries, skip, mine, order, lse, scale, slot, result)


@numba.njit(parallel=True, **KERNEL)
def _update(
    weight: Array, moment: Array, rows: Array, gradient: Array, lr: Any, keep: Any, share: Any, floor: Any
) -> None:
    for slot in numba.prange(len(rows)):
        row, g = rows[slot], load(gradient, slot)
        moment[row] += total(g * g) * share
        store(weight, row, load(weight, row) * keep - g * (lr / np.sqrt(moment[row] + floor)))
