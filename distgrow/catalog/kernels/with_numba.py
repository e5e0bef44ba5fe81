"""The kernels as loops over ragged blocks, each finished while it is in cache: CPUs and narrow clusters."""

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.blocks import MASKED, Blocks
from distgrow.catalog.kernels import Request, RowStep, Shard
from distgrow.catalog.kernels.vectors import OPTIONS, combine, exponentiate, largest, logits_of, follow_torch_threads
from distgrow.data.arrays import offsets_of

Array = np.ndarray


def _inputs(shard: Shard, request: Request, blocks: Blocks) -> tuple[Array, ...]:
    follow_torch_threads()
    floats = (shard.weight.numpy(), shard.bias.numpy(), request.queries.numpy())
    return *floats, request.skip, blocks.start, blocks.size, blocks.first, blocks.count, blocks.order


def score(shard: Shard, request: Request, blocks: Blocks) -> tuple[Tensor, Tensor]:
    lse, mean = torch.full((len(request.skip),), MASKED), torch.zeros(request.queries.shape)
    _score(*_inputs(shard, request, blocks), lse.numpy(), mean.numpy())
    return lse, mean


def gradient(shard: Shard, request: Request, blocks: Blocks, lse: Tensor, scale: Tensor) -> Tensor:
    slots = offsets_of(blocks.size)
    result = torch.zeros(slots[-1], shard.weight.shape[1])
    _gradient(*_inputs(shard, request, blocks), lse.numpy(), scale.numpy(), slots, result.numpy())
    return result


def update(weight: Tensor, moment: Tensor, rows: np.ndarray, gradient: Tensor, step: RowStep) -> None:
    numbers = np.array([step.lr, step.keep, step.unit, step.floor], np.float32)
    _update(weight.numpy(), moment.numpy(), rows, gradient.numpy(), *numbers)


@numba.njit(parallel=True, **OPTIONS)
def _score(
    weight: Array, bias: Array, queries: Array, skip: Array,
    start: Array, size: Array, first: Array, count: Array, order: Array,
    lse: Array, mean: Array,
) -> None:  # fmt: skip
    for b in numba.prange(len(start)):
        low, high = start[b], start[b] + size[b]
        rows, offsets, p = weight[low:high], bias[low:high], np.empty(size[b], np.float32)
        for q in order[first[b] : first[b] + count[b]]:
            logits_of(queries[q], rows, offsets, p)
            if low <= skip[q] < high:
                p[skip[q] - low] = MASKED
            peak = largest(p)
            total = exponentiate(p, peak, p)
            lse[q] = peak + np.log(total)
            combine(p, rows, mean[q])
            for k in range(mean.shape[1]):
                mean[q, k] /= total


@numba.njit(parallel=True, **OPTIONS)
def _gradient(
    weight: Array, bias: Array, queries: Array, skip: Array,
    start: Array, size: Array, first: Array, count: Array, order: Array,
    lse: Array, scale: Array, slots: Array, result: Array,
) -> None:  # fmt: skip
    for b in numba.prange(len(start)):
        low, high = start[b], start[b] + size[b]
        rows, offsets, p = weight[low:high], bias[low:high], np.empty(size[b], np.float32)
        for q in order[first[b] : first[b] + count[b]]:
            logits_of(queries[q], rows, offsets, p)
            if low <= skip[q] < high:
                p[skip[q] - low] = MASKED
            exponentiate(p, lse[q], p)
            for r in range(size[b]):
                for k in range(result.shape[1]):
                    result[slots[b] + r, k] += scale[q] * p[r] * queries[q, k]


@numba.njit(parallel=True, **OPTIONS)
def _update(
    weight: Array,
    moment: Array,
    rows: Array,
    gradient: Array,
    lr: float,
    keep: float,
    unit: float,
    floor: float,
) -> None:
    for slot in numba.prange(len(rows)):
        row, squares = rows[slot], np.float32(0)
        for k in range(weight.shape[1]):
            squares += gradient[slot, k] * gradient[slot, k]
        moment[row] += squares * unit * unit / np.float32(weight.shape[1])
        rate = lr * unit / np.sqrt(moment[row] + floor)
        for k in range(weight.shape[1]):
            weight[row, k] = keep * weight[row, k] - rate * gradient[slot, k]
