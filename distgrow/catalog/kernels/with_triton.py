"""The kernels in Triton. A block's logits live in registers and never reach the GPU's memory."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from distgrow.catalog.blocks import MASKED, Blocks
from distgrow.catalog.kernels import Request, RowStep, Shard
from distgrow.catalog.team import upload
from distgrow.data.arrays import offsets_of, owners, ranges

QUERIES, ROWS = 16, 64  # of a tile: a cluster meets few queries in a step, and 16 is the least for `tl.dot`
_MASKED = tl.constexpr(MASKED)


def _constants(dim: int) -> dict[str, int]:
    return {"DIM": dim, "PADDED": max(16, triton.next_power_of_2(dim)), "ROWS": ROWS}


def _inputs(shard: Shard, request: Request, blocks: Blocks, work: list[np.ndarray]) -> tuple[Tensor, ...]:
    arrays = (request.skip, blocks.order, np.stack(work, axis=1))
    return shard.weight, shard.bias, request.queries, *(upload(a, shard.weight.device) for a in arrays)


def score(shard: Shard, request: Request, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """One program for each tile of a block's queries; it walks over the block's rows."""
    mean = shard.weight.new_zeros(request.queries.shape)
    lse = mean.new_full((len(mean),), MASKED)
    pieces = -(-blocks.count // QUERIES)
    cut, done = blocks[owners(pieces)], ranges(np.zeros_like(pieces), pieces) * QUERIES
    inputs = _inputs(shard, request, blocks, [cut.start, cut.size, cut.first + done, cut.count - done])
    score_kernel[(len(cut),)](*inputs, lse, mean, QUERIES=QUERIES, **_constants(mean.shape[1]))
    return lse, mean


def gradient(shard: Shard, request: Request, blocks: Blocks, lse: Tensor, scale: Tensor) -> Tensor:
    """One program for each tile of a block's rows; it walks over the block's queries, so needs no atomics."""
    cut, _ = blocks.slabs(ROWS)
    slots = offsets_of(cut.size)
    result = shard.weight.new_empty(slots[-1], shard.weight.shape[1])
    inputs = _inputs(shard, request, blocks, [cut.start, cut.size, cut.first, cut.count, slots[:-1]])
    gradient_kernel[(len(cut),)](*inputs, lse, scale, result, QUERIES=QUERIES, **_constants(result.shape[1]))
    return result


def update(weight: Tensor, moment: Tensor, rows: np.ndarray, gradient: Tensor, step: RowStep) -> None:
    places, numbers = upload(rows, weight.device), (step.lr, step.keep, step.unit, step.floor)
    grid = (triton.cdiv(len(rows), ROWS),)
    update_kernel[grid](weight, moment, places, gradient, len(rows), *numbers, **_constants(weight.shape[1]))


@triton.jit
def _vectors(
    matrix: tl.tensor, places: tl.tensor, real: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tuple:
    """The addresses of some rows of a matrix, and their mask."""
    column = tl.arange(0, PADDED)[None, :]
    return matrix + places[:, None] * DIM + column, real[:, None] & (column < DIM)


@triton.jit
def _load(
    matrix: tl.tensor, places: tl.tensor, real: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    address, mask = _vectors(matrix, places, real, DIM, PADDED)
    return tl.load(address, mask, other=0.0)


@triton.jit
def _logits(
    q: tl.tensor, e: tl.tensor, bias: tl.tensor, row: tl.tensor, real: tl.tensor, skipped: tl.tensor
) -> tl.tensor:
    logits = tl.dot(q, tl.trans(e), input_precision="ieee") + tl.load(bias + row, real, other=0.0)[None, :]
    return tl.where(real[None, :] & (row[None, :] != skipped[:, None]), logits, _MASKED)


@triton.jit
def score_kernel(
    weight: tl.tensor, bias: tl.tensor, queries: tl.tensor, skip: tl.tensor,
    order: tl.tensor, work: tl.tensor, lse: tl.tensor, mean: tl.tensor,
    QUERIES: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    mine = work + tl.program_id(0) * 4
    start, size, first, count = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2), tl.load(mine + 3)
    asked = tl.arange(0, QUERIES) < count
    query = tl.load(order + first + tl.arange(0, QUERIES), asked, other=0)
    q, skipped = _load(queries, query, asked, DIM, PADDED), tl.load(skip + query)
    peak = tl.full((QUERIES,), _MASKED, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    weighted = tl.zeros((QUERIES, PADDED), tl.float32)
    for done in range(0, size, ROWS):
        row = start + done + tl.arange(0, ROWS)
        real = row < start + size
        e = _load(weight, row, real, DIM, PADDED).to(q.dtype)
        logits = _logits(q, e, bias, row, real, skipped)
        higher = tl.maximum(peak, tl.max(logits, 1))
        p, shrink = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(p, 1)
        weighted = weighted * shrink[:, None] + tl.dot(p.to(q.dtype), e, input_precision="ieee")
        peak = higher
    tl.store(lse + query, peak + tl.log(total), asked)
    address, mask = _vectors(mean, query, asked, DIM, PADDED)
    tl.store(address, weighted / total[:, None], mask)


@triton.jit
def gradient_kernel(
    weight: tl.tensor, bias: tl.tensor, queries: tl.tensor, skip: tl.tensor,
    order: tl.tensor, work: tl.tensor, lse: tl.tensor, scale: tl.tensor, result: tl.tensor,
    QUERIES: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    mine = work + tl.program_id(0) * 5
    start, size, first, count = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2), tl.load(mine + 3)
    row, real = start + tl.arange(0, ROWS), tl.arange(0, ROWS) < size
    scored = tl.arange(0, ROWS) < tl.where(count > 0, size, 0)
    e = _load(weight, row, scored, DIM, PADDED).to(queries.dtype.element_ty)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for done in range(0, count, QUERIES):
        asked = done + tl.arange(0, QUERIES) < count
        query = tl.load(order + first + done + tl.arange(0, QUERIES), asked, other=0)
        q = _load(queries, query, asked, DIM, PADDED)
        logits = _logits(q, e, bias, row, real, tl.load(skip + query))
        p = tl.exp(logits - tl.load(lse + query, asked, other=-_MASKED)[:, None])
        p *= tl.load(scale + query, asked, other=0.0)[:, None]
        total += tl.dot(tl.trans(p.to(q.dtype)), q, input_precision="ieee")
    address, mask = _vectors(result, tl.load(mine + 4) + tl.arange(0, ROWS), real, DIM, PADDED)
    tl.store(address, total, mask)


@triton.jit
def update_kernel(
    weight: tl.tensor, moment: tl.tensor, rows: tl.tensor, gradient: tl.tensor, count: tl.tensor,
    lr: tl.tensor, keep: tl.tensor, unit: tl.tensor, floor: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = slot < count
    row = tl.load(rows + slot, real, other=0)
    g = _load(gradient, slot, real, DIM, PADDED) * unit
    moments = tl.load(moment + row, real, other=0.0) + tl.sum(g * g, 1) / DIM
    tl.store(moment + row, moments, real)
    address, mask = _vectors(weight, row, real, DIM, PADDED)
    tl.store(address, keep * tl.load(address, mask) - (lr / tl.sqrt(moments + floor))[:, None] * g, mask)
