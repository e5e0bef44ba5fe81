"""The kernels in Triton. A block's logits and its rows' gradient live in registers, and never reach memory.

Their work is planned on the device, in tensors whose shapes do not depend on the batch's values.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from distgrow.embedding.kernels import AdagradArgs, Shard
from distgrow.jit.constants import DITHER, MASKED

# A cluster meets few queries in a step, and 16 is the least for `tl.dot`.
SCORING = {"QUERIES": 16, "ROWS": 16}
DESCENDING = {"QUERIES": 16, "ROWS": 32}
_WARP_SHARE = 2048  # numbers of a tile of rows; more would not stay in a warp's registers
_UPDATED_ROWS = 32
_MASKED, _DITHER = tl.constexpr(MASKED), tl.constexpr(DITHER)


@dataclass(frozen=True)
class WorkPlan:
    """A program's work is a first row, a number of rows, a first place in `order` and a number of queries."""

    order: Tensor  # [queries]
    scoring: Tensor  # [programs, 4] a tile of a block's queries against all its rows
    descending: Tensor  # [programs, 4] a tile of a block's rows against all its queries, so no atomics

    @staticmethod
    def of(block: Tensor, start: Tensor, size: Tensor, rows: int, widest: int) -> "WorkPlan":
        """Query q meets `size[block[q]]` rows from `start[block[q]]`. Lower blocks are begun first.

        `rows` and `widest` bound the sum and the largest of `size`.
        """
        ordered, order = block.int().sort(stable=True)
        most = min(len(start), len(block))
        number = torch.diff(ordered, prepend=ordered[:1]).bool().cumsum(0)
        edges = torch.searchsorted(number, torch.arange(most + 1, device=block.device))
        first, count = edges[:-1], edges.diff()
        asked = ordered[first.clamp_max(len(block) - 1)]
        blocks = torch.stack([start[asked], size[asked] * count.bool(), first, count], 1)
        queries, width = SCORING["QUERIES"], DESCENDING["ROWS"]
        return WorkPlan(
            order,
            _cut(blocks, 2, queries, most + len(block) // queries),
            _cut(blocks, 0, width, min(most + rows // width, most * triton.cdiv(widest, width))),
        )


def _cut(blocks: Tensor, column: int, length: int, programs: int) -> Tensor:
    """Cut the runs in two columns into pieces. Programs beyond the last piece get a length below one."""
    pieces = (blocks[:, column + 1] + (length - 1)) // length
    ends, program = pieces.cumsum(0), torch.arange(programs, device=blocks.device)
    block = torch.searchsorted(ends[:-1], program, right=True)
    work, done = blocks[block], (program - (ends - pieces)[block]) * length
    work[:, column].add_(done)
    work[:, column + 1].sub_(done)
    return work


def _widths(dim: int) -> dict[str, int]:
    return {"DIM": dim, "PADDED": max(16, triton.next_power_of_2(dim))}


def _fitted(tiling: dict[str, int], dim: int) -> dict[str, int]:
    warps = _widths(dim)["PADDED"] * tiling["ROWS"] // _WARP_SHARE
    return tiling | _widths(dim) | {"num_warps": min(8, max(1, warps)), "num_stages": 1}


def score(shard: Shard, queries: Tensor, skip: Tensor, plan: WorkPlan) -> tuple[Tensor, Tensor]:
    mean, lse = shard.bias.new_empty(queries.shape), shard.bias.new_empty(len(queries))
    score_kernel[(len(plan.scoring),)](
        shard.weight, shard.bias, queries, skip, plan.order, plan.scoring, lse, mean,
        **_fitted(SCORING, mean.shape[1]),
    )  # fmt: skip
    return lse, mean


def fused_backward_update(
    shard: Shard, queries: Tensor, skip: Tensor, plan: WorkPlan, lse: Tensor, scale: Tensor,
    slots: Tensor, direct: Tensor, rule: Tensor,
) -> None:  # fmt: skip
    """`gradient` and `update` in one pass. A row whose slot is not −1 adds that row of `direct`.

    The slots of the rows that it updates go back to −1.
    """
    descend_kernel[(len(plan.descending),)](
        shard.weight, shard.bias, queries, skip, plan.order, plan.descending, lse, scale,
        shard.accumulator, slots, direct, rule, **_fitted(DESCENDING, queries.shape[1]),
    )  # fmt: skip


def update_rest(shard: Shard, rows: Tensor, slots: Tensor, direct: Tensor, rule: Tensor) -> None:
    """Update those of `rows` that still have a slot, and take it away."""
    update_kernel[(triton.cdiv(len(rows), _UPDATED_ROWS),)](
        shard.weight, shard.accumulator, slots, direct, rule, rows, len(rows),
        ROWS=_UPDATED_ROWS, **_widths(direct.shape[1]),
    )  # fmt: skip


def log_softmaxes(
    shard: Shard, queries: Tensor, query: Tensor, start: Tensor, first: Tensor, base: Tensor
) -> Tensor:
    """For ranking, in fp32. Pair p's rows from `start[p]` fill the places `first[p]:first[p + 1]`."""
    values = shard.bias.new_empty(int(first[-1]))
    if len(query):
        log_softmax_kernel[(len(query),)](
            shard.weight, shard.bias, queries, query, start, first, base, values,
            **_fitted({"ROWS": SCORING["ROWS"]}, queries.shape[1]),
        )  # fmt: skip
    return values


def rule_of(step: AdagradArgs, device: torch.device) -> Tensor:
    numbers = step.lr, step.decay, step.grad_scale, step.floor, step.rounding_seed
    return torch.stack(
        [x if isinstance(x, Tensor) else torch.full((), float(x), device=device) for x in numbers]
    )


@triton.jit
def _vectors(
    matrix: tl.tensor, places: tl.tensor, real: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tuple:
    """The addresses of some rows of a matrix, and their mask."""
    column = tl.arange(0, PADDED)[None, :]
    return matrix + places[:, None].to(tl.int64) * DIM + column, real[:, None] & (column < DIM)


@triton.jit
def _load(
    matrix: tl.tensor, places: tl.tensor, real: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    address, mask = _vectors(matrix, places, real, DIM, PADDED)
    return tl.load(address, mask, other=0.0)


@triton.jit
def _my_work(work: tl.tensor) -> tuple:
    mine = work + tl.program_id(0) * 4
    return tl.load(mine), tl.load(mine + 1).to(tl.int32), tl.load(mine + 2), tl.load(mine + 3).to(tl.int32)


@triton.jit
def score_kernel(
    weight: tl.tensor, bias: tl.tensor, queries: tl.tensor, skip: tl.tensor,
    order: tl.tensor, work: tl.tensor, lse: tl.tensor, mean: tl.tensor,
    QUERIES: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    start, size, first, count = _my_work(work)
    if count > 0:
        asked = tl.arange(0, QUERIES) < count
        query = tl.load(order + first + tl.arange(0, QUERIES), asked, other=0)
        # Each tile is asked for before it is needed, so that the waits for memory overlap.
        column, weight, bias = tl.arange(0, ROWS), weight + start * DIM, bias + start
        coming = _load(weight, column, column < size, DIM, PADDED)
        biases = tl.load(bias + column, column < size, other=_MASKED)
        q = _load(queries, query, asked, DIM, PADDED)
        skipped = (tl.load(skip + query) - start).to(tl.int32)
        peak = tl.full((QUERIES,), _MASKED, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        weighted = tl.zeros((QUERIES, PADDED), tl.float32)
        for done in range(0, size, ROWS):
            e, later = coming.to(q.dtype), done + ROWS + column
            coming = _load(weight, later, later < size, DIM, PADDED)
            logits = tl.dot(q, tl.trans(e), input_precision="ieee") + biases[None, :]
            biases = tl.load(bias + later, later < size, other=_MASKED)
            logits = tl.where(done + column[None, :] != skipped[:, None], logits, _MASKED)
            higher = tl.maximum(peak, tl.max(logits, 1))
            p, shrink = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
            total = total * shrink + tl.sum(p, 1)
            weighted = tl.dot(p.to(q.dtype), e, weighted * shrink[:, None], input_precision="ieee")
            peak = higher
        total = tl.maximum(total, 1.0)  # a shard may hold none of a cluster's rows
        tl.store(lse + query, peak + tl.log(total), asked)
        address, mask = _vectors(mean, query, asked, DIM, PADDED)
        tl.store(address, weighted * (1 / total)[:, None], mask)


@triton.jit
def _update(
    weight: tl.tensor, accumulator: tl.tensor, slots: tl.tensor, rule: tl.tensor,
    row: tl.tensor, real: tl.tensor, e: tl.tensor, before: tl.tensor, gradient: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    lr, decay, grad_scale, floor = tl.load(rule), tl.load(rule + 1), tl.load(rule + 2), tl.load(rule + 3)
    moments = before + tl.sum(gradient * gradient, 1) * (grad_scale * grad_scale / DIM)
    tl.debug_barrier()  # several threads read each moment and slot, and one writes it
    tl.store(accumulator + row, moments, real)
    tl.store(slots + row, -1, real)
    address, mask = _vectors(weight, row, real, DIM, PADDED)
    new = decay * e.to(tl.float32) - (lr * grad_scale * tl.rsqrt(moments + floor))[:, None] * gradient
    if weight.dtype.element_ty == tl.bfloat16:
        place = row[:, None].to(tl.int64) * DIM + tl.arange(0, PADDED)[None, :]
        carry = ((place * _DITHER + tl.load(rule + 4).to(tl.int64)) & 0xFFFF).to(tl.int32)
        bits = (new.to(tl.int32, bitcast=True) + tl.where(new == new, carry, 0)) >> 16
        new = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(address, new, mask)


@triton.jit
def _asking(
    queries: tl.tensor, skip: tl.tensor, lse: tl.tensor, scale: tl.tensor, query: tl.tensor, real: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> tuple:  # fmt: skip
    q, skipped = _load(queries, query, real, DIM, PADDED), tl.load(skip + query, real, other=-1)
    return q, skipped, tl.load(lse + query, real, other=-_MASKED), tl.load(scale + query, real, other=0.0)


@triton.jit
def descend_kernel(
    weight: tl.tensor, bias: tl.tensor, queries: tl.tensor, skip: tl.tensor,
    order: tl.tensor, work: tl.tensor, lse: tl.tensor, scale: tl.tensor,
    accumulator: tl.tensor, slots: tl.tensor, direct: tl.tensor, rule: tl.tensor,
    QUERIES: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    start, size, first, count = _my_work(work)
    if size > 0:
        column, place, order = tl.arange(0, ROWS), tl.arange(0, QUERIES), order + first
        row, real = start + column, column < size
        query = tl.load(order + place, place < count, other=0)
        e, before = _load(weight, row, real, DIM, PADDED), tl.load(accumulator + row, real, other=0.0)
        slot, biases = tl.load(slots + row, real, other=-1), tl.load(bias + row, real, other=_MASKED)
        # While a tile of queries is used, the next is on its way, and the numbers of the one after that.
        coming = _asking(queries, skip, lse, scale, query, place < count, DIM, PADDED)
        query = tl.load(order + QUERIES + place, QUERIES + place < count, other=0)
        total = _load(direct, slot, slot >= 0, DIM, PADDED)
        rounded = e.to(queries.dtype.element_ty)
        for done in range(0, count, QUERIES):
            q, skipped, sums, scales = coming
            later = done + QUERIES + place
            coming = _asking(queries, skip, lse, scale, query, later < count, DIM, PADDED)
            query = tl.load(order + QUERIES + later, QUERIES + later < count, other=0)
            logits = tl.dot(rounded, tl.trans(q), input_precision="ieee") + biases[:, None]
            p = tl.exp(logits - sums[None, :]) * scales[None, :]
            p = tl.where(column[:, None] != (skipped - start).to(tl.int32)[None, :], p, 0.0)
            total = tl.dot(p.to(q.dtype), q, total, input_precision="ieee")
        _update(weight, accumulator, slots, rule, row, real, e, before, total, DIM, PADDED)


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    weight: tl.tensor, accumulator: tl.tensor, slots: tl.tensor, direct: tl.tensor, rule: tl.tensor,
    rows: tl.tensor, count: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + slot, slot < count, other=0)
    real = tl.load(slots + row, slot < count, other=-1) == slot
    e, before = _load(weight, row, real, DIM, PADDED), tl.load(accumulator + row, real, other=0.0)
    gradient = _load(direct, slot, real, DIM, PADDED)
    _update(weight, accumulator, slots, rule, row, real, e, before, gradient, DIM, PADDED)


@triton.jit
def log_softmax_kernel(
    weight: tl.tensor, bias: tl.tensor, queries: tl.tensor, query: tl.tensor,
    starts: tl.tensor, firsts: tl.tensor, base: tl.tensor, values: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    pair, lane = tl.program_id(0), tl.arange(0, PADDED)
    start, first = tl.load(starts + pair), tl.load(firsts + pair)
    size = (tl.load(firsts + pair + 1) - first).to(tl.int32)
    q = tl.load(queries + tl.load(query + pair) * DIM + lane, lane < DIM, other=0.0)
    peak, total = tl.full((ROWS,), _MASKED, tl.float32), tl.zeros((ROWS,), tl.float32)
    for done in range(0, size, ROWS):
        column = done + tl.arange(0, ROWS)
        logits = tl.sum(
            _load(weight, start + column, column < size, DIM, PADDED).to(tl.float32) * q[None, :], 1
        )
        logits += tl.load(bias + start + column, column < size, other=_MASKED)
        tl.store(values + first + column, logits, column < size)
        higher = tl.maximum(peak, logits)
        total, peak = total * tl.exp(peak - higher) + tl.exp(logits - higher), higher
    highest = tl.max(peak, 0)
    lse = highest + tl.log(tl.sum(total * tl.exp(peak - highest), 0))
    for done in range(0, size, ROWS):
        column = done + tl.arange(0, ROWS)
        tl.debug_barrier()  # other threads than those that wrote a place may read it
        logits = tl.load(values + first + column, column < size)
        tl.debug_barrier()
        tl.store(values + first + column, logits - lse + tl.load(base + pair), column < size)
