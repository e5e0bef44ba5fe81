"""The shard's operations in Triton. A block's logits and its rows' gradient live in registers only.

This backend does not implement `Kernels`. Its work is planned on the device, as a `WorkPlan` whose shapes do
not depend on the batch's values, so a step never waits for the host and can be replayed as a CUDA graph. A
step calls `score`, and after the backward pass `fused_backward_update` and `update_unscored`.

The functions and kernels share these arguments:

    queries        [queries, dim]   in the precision that matrix products may use
    skip           [queries]        as in `ScoreInputs`
    lse, grad_lse  [queries]        the log-sum-exps and their gradient
    grad_lookups   [look-ups, dim]  the gradients of looked-up rows
    slots          [rows]           int32: where in `grad_lookups` a row's whole gradient is, or −1
    adagrad        [5]              from `pack_adagrad`
    DIM, PADDED_DIM                 a row's width, and that padded to a power of two
    QUERIES, ROWS                   how many of each a program holds at a time
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from distgrow.embedding.kernels.interface import AdagradArgs, Shard
from distgrow.jit.constants import DITHER, MASKED

_MIN_DOT_SIZE = 16  # of any side of `tl.dot`
_QUERIES = _MIN_DOT_SIZE  # a cluster meets few queries in a step
_SCORE_ROWS = 16
_BACKWARD_ROWS = 32
_UPDATE_ROWS = 32
_NUMBERS_PER_WARP = 2048  # of a chunk of rows; more would not stay in a warp's registers
_MAX_WARPS = 8
_START, _SIZE, _FIRST, _COUNT = range(4)  # the columns of a program's work, named as in `Blocks`

# A kernel can read a global only if it is a constexpr.
_MASKED = tl.constexpr(MASKED)
_DITHER = tl.constexpr(DITHER)


@dataclass(frozen=True)
class WorkPlan:
    """What each Triton program does in one step: the device's counterpart of `Blocks`.

    A program's work is four numbers: a first row, the rows left in its block, a first position in `order`,
    and the queries left in its block. There are as many programs as the worst batch of this size would need,
    and the spare ones have nothing left.
    """

    order: Tensor  # [queries] the queries' ids, block by block
    score_work: Tensor  # [programs, 4] a chunk of a block's queries against all its rows
    backward_work: Tensor  # [programs, 4] a chunk of a block's rows against all its queries, so no atomics

    @staticmethod
    def of(block: Tensor, start: Tensor, size: Tensor, rows: int, widest: int) -> "WorkPlan":
        """Query q meets `size[block[q]]` rows from `start[block[q]]`. Lower blocks are begun first.

        `rows` and `widest` are upper bounds on the sum and on the largest of `size`.
        """
        queries = len(block)
        max_blocks = min(len(start), queries)

        # `torch.unique` would wait for the host, so find the runs of equal blocks in fixed shapes.
        sorted_blocks, order = block.int().sort(stable=True)
        run_of_query = torch.diff(sorted_blocks, prepend=sorted_blocks[:1]).bool().cumsum(0)
        run_offsets = torch.searchsorted(run_of_query, torch.arange(max_blocks + 1, device=block.device))
        first = run_offsets[:-1]
        count = run_offsets.diff()  # 0 beyond the last run
        block_of_run = sorted_blocks[first.clamp_max(queries - 1)]
        run_size = size[block_of_run] * count.bool()
        blocks = torch.stack([start[block_of_run], run_size, first, count], 1)

        score_programs = max_blocks + queries // _QUERIES
        backward_programs = min(
            max_blocks + rows // _BACKWARD_ROWS, max_blocks * triton.cdiv(widest, _BACKWARD_ROWS)
        )
        return WorkPlan(
            order=order,
            score_work=_split_work(blocks, _FIRST, _COUNT, _QUERIES, score_programs),
            backward_work=_split_work(blocks, _START, _SIZE, _BACKWARD_ROWS, backward_programs),
        )


def _split_work(
    blocks: Tensor, begin_column: int, length_column: int, chunk_size: int, programs: int
) -> Tensor:
    """[blocks, 4] → [programs, 4]: cut the range that two columns describe into one chunk for each program.

    Programs beyond the last chunk get a length below one.
    """
    chunks = (blocks[:, length_column] + (chunk_size - 1)) // chunk_size
    chunk_ends = chunks.cumsum(0)
    program = torch.arange(programs, device=blocks.device)
    block = torch.searchsorted(chunk_ends[:-1], program, right=True)
    first_program = (chunk_ends - chunks)[block]
    offset = (program - first_program) * chunk_size
    work = blocks[block]
    work[:, begin_column].add_(offset)
    work[:, length_column].sub_(offset)
    return work


def _padded_dim(dim: int) -> int:
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(dim))


def _launch_options(rows: int, dim: int) -> dict[str, int]:
    """For a kernel that holds `rows` rows at a time."""
    warps = _padded_dim(dim) * rows // _NUMBERS_PER_WARP
    return {
        "ROWS": rows,
        "DIM": dim,
        "PADDED_DIM": _padded_dim(dim),
        "num_warps": min(_MAX_WARPS, max(1, warps)),
        "num_stages": 1,  # the kernels load ahead by themselves
    }


def pack_adagrad(args: AdagradArgs, device: torch.device) -> Tensor:
    """[5]: lr, decay, grad_scale, floor and rounding_seed, on the device."""
    scalars = []
    for number in (args.lr, args.decay, args.grad_scale, args.floor, args.rounding_seed):
        if isinstance(number, Tensor):
            scalars.append(number)
        else:
            scalars.append(torch.full((), float(number), device=device))
    return torch.stack(scalars)


def score(shard: Shard, queries: Tensor, skip: Tensor, plan: WorkPlan) -> tuple[Tensor, Tensor]:
    """Log-sum-exps [queries] and mean rows [queries, dim], as `Kernels.score` defines them."""
    mean = shard.bias.new_empty(queries.shape)
    lse = shard.bias.new_empty(len(queries))
    grid = (len(plan.score_work),)
    score_kernel[grid](
        shard.weight,
        shard.bias,
        queries,
        skip,
        plan.order,
        plan.score_work,
        lse,
        mean,
        QUERIES=_QUERIES,
        **_launch_options(_SCORE_ROWS, queries.shape[1]),
    )
    return lse, mean


def fused_backward_update(
    shard: Shard,
    queries: Tensor,
    skip: Tensor,
    plan: WorkPlan,
    lse: Tensor,
    grad_lse: Tensor,
    slots: Tensor,
    grad_lookups: Tensor,
    adagrad: Tensor,
) -> None:
    """Update every scored row with the gradient of its scoring and its look-ups. Its slot goes back to −1."""
    grid = (len(plan.backward_work),)
    backward_update_kernel[grid](
        shard.weight,
        shard.bias,
        queries,
        skip,
        plan.order,
        plan.backward_work,
        lse,
        grad_lse,
        shard.accumulator,
        slots,
        grad_lookups,
        adagrad,
        QUERIES=_QUERIES,
        **_launch_options(_BACKWARD_ROWS, queries.shape[1]),
    )


def update_unscored(shard: Shard, rows: Tensor, slots: Tensor, grad_lookups: Tensor, adagrad: Tensor) -> None:
    """Update the looked-up `rows` [look-ups] that were not scored, and so still have a slot. Clear those."""
    dim = grad_lookups.shape[1]
    grid = (triton.cdiv(len(rows), _UPDATE_ROWS),)
    update_kernel[grid](
        shard.weight,
        shard.accumulator,
        slots,
        grad_lookups,
        adagrad,
        rows,
        len(rows),
        DIM=dim,
        PADDED_DIM=_padded_dim(dim),
        ROWS=_UPDATE_ROWS,
    )


def log_softmaxes(
    shard: Shard, queries: Tensor, query_ids: Tensor, starts: Tensor, offsets: Tensor, bounds: Tensor
) -> Tensor:
    """For ranking, in fp32: the scores of all rows of some pairs of a query and a group, end to end.

    Pair p fills `offsets[p] : offsets[p + 1]` of the result with `bounds[p]` plus the log-softmax of
    `queries[query_ids[p]]` over as many rows from `starts[p]`.
    """
    out = shard.bias.new_empty(int(offsets[-1]))
    if len(query_ids):
        grid = (len(query_ids),)
        log_softmax_kernel[grid](
            shard.weight,
            shard.bias,
            queries,
            query_ids,
            starts,
            offsets,
            bounds,
            out,
            **_launch_options(_SCORE_ROWS, queries.shape[1]),
        )
    return out


@triton.jit
def _row_pointers(
    matrix: tl.tensor, row_ids: tl.tensor, is_real: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tuple:
    """Pointers [n, PADDED_DIM] to the rows `row_ids` [n] of a matrix, and their mask."""
    column = tl.arange(0, PADDED_DIM)[None, :]
    pointers = matrix + row_ids[:, None].to(tl.int64) * DIM + column
    mask = is_real[:, None] & (column < DIM)
    return pointers, mask


@triton.jit
def _load_rows(
    matrix: tl.tensor, row_ids: tl.tensor, is_real: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """The rows `row_ids` [n] of a matrix, as [n, PADDED_DIM]. Padding is zero."""
    pointers, mask = _row_pointers(matrix, row_ids, is_real, DIM, PADDED_DIM)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _load_work(work: tl.tensor) -> tuple:
    """This program's row of a `WorkPlan`'s work [programs, 4]."""
    own = work + tl.program_id(0) * 4
    start = tl.load(own)
    size = tl.load(own + 1).to(tl.int32)
    first = tl.load(own + 2)
    count = tl.load(own + 3).to(tl.int32)
    return start, size, first, count


@triton.jit
def score_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    queries: tl.tensor,
    skip: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    lse: tl.tensor,
    mean: tl.tensor,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fill `lse` [queries] and `mean` [queries, DIM].

    A program takes `QUERIES` queries of one block through all its rows, with an online softmax as in
    FlashAttention. Each chunk of rows is loaded one iteration early, so that the waits for memory overlap.
    """
    start, size, first, count = _load_work(work)
    if count > 0:
        is_real = tl.arange(0, QUERIES) < count
        query_ids = tl.load(order + first + tl.arange(0, QUERIES), is_real, other=0)
        row_range = tl.arange(0, ROWS)
        block_weight = weight + start * DIM
        block_bias = bias + start
        next_rows = _load_rows(block_weight, row_range, row_range < size, DIM, PADDED_DIM)
        biases = tl.load(block_bias + row_range, row_range < size, other=_MASKED)
        q = _load_rows(queries, query_ids, is_real, DIM, PADDED_DIM)
        skip_in_block = (tl.load(skip + query_ids) - start).to(tl.int32)

        max_logit = tl.full((QUERIES,), _MASKED, tl.float32)
        sum_exp = tl.zeros((QUERIES,), tl.float32)
        row_sum = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
        for chunk_start in range(0, size, ROWS):
            rows = next_rows.to(q.dtype)
            next_ids = chunk_start + ROWS + row_range
            next_rows = _load_rows(block_weight, next_ids, next_ids < size, DIM, PADDED_DIM)
            logits = tl.dot(q, tl.trans(rows), input_precision="ieee") + biases[None, :]  # [QUERIES, ROWS]
            biases = tl.load(block_bias + next_ids, next_ids < size, other=_MASKED)
            is_kept = chunk_start + row_range[None, :] != skip_in_block[:, None]
            logits = tl.where(is_kept, logits, _MASKED)

            new_max = tl.maximum(max_logit, tl.max(logits, 1))
            exponentials = tl.exp(logits - new_max[:, None])
            rescale = tl.exp(max_logit - new_max)
            sum_exp = sum_exp * rescale + tl.sum(exponentials, 1)
            row_sum = tl.dot(
                exponentials.to(q.dtype), rows, row_sum * rescale[:, None], input_precision="ieee"
            )
            max_logit = new_max

        sum_exp = tl.maximum(sum_exp, 1.0)  # a shard may hold none of a cluster's rows
        tl.store(lse + query_ids, max_logit + tl.log(sum_exp), is_real)
        pointers, mask = _row_pointers(mean, query_ids, is_real, DIM, PADDED_DIM)
        tl.store(pointers, row_sum * (1 / sum_exp)[:, None], mask)


@triton.jit
def _update_rows(
    weight: tl.tensor,
    accumulator: tl.tensor,
    slots: tl.tensor,
    adagrad: tl.tensor,
    row_ids: tl.tensor,
    is_real: tl.tensor,
    rows: tl.tensor,
    old_accumulated: tl.tensor,
    grad_rows: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Store the Adagrad step of the rows `row_ids` [ROWS], and clear their slots.

    `rows` and `grad_rows` [ROWS, PADDED_DIM] and `old_accumulated` [ROWS] are values that the caller holds.
    """
    lr = tl.load(adagrad)
    decay = tl.load(adagrad + 1)
    grad_scale = tl.load(adagrad + 2)
    floor = tl.load(adagrad + 3)
    accumulated = old_accumulated + tl.sum(grad_rows * grad_rows, 1) * (grad_scale * grad_scale / DIM)
    tl.debug_barrier()  # several threads read each accumulator and slot, and one writes it
    tl.store(accumulator + row_ids, accumulated, is_real)
    tl.store(slots + row_ids, -1, is_real)

    pointers, mask = _row_pointers(weight, row_ids, is_real, DIM, PADDED_DIM)
    decayed = decay * rows.to(tl.float32)
    step_sizes = lr * grad_scale * tl.rsqrt(accumulated + floor)
    updated = decayed - step_sizes[:, None] * grad_rows
    if weight.dtype.element_ty == tl.bfloat16:  # round stochastically, as `AdagradArgs` describes
        flat_indices = row_ids[:, None].to(tl.int64) * DIM + tl.arange(0, PADDED_DIM)[None, :]
        noise = ((flat_indices * _DITHER + tl.load(adagrad + 4).to(tl.int64)) & 0xFFFF).to(tl.int32)
        bits = updated.to(tl.int32, bitcast=True)
        bits += tl.where(updated == updated, noise, 0)  # noise could turn a NaN into a number
        updated = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, updated, mask)


@triton.jit
def _load_queries(
    queries: tl.tensor,
    skip: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    query_ids: tl.tensor,
    is_real: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple:
    """The entries `query_ids` [QUERIES] of the first four arguments. Padding adds nothing to a gradient."""
    q = _load_rows(queries, query_ids, is_real, DIM, PADDED_DIM)
    q_skip = tl.load(skip + query_ids, is_real, other=-1)
    q_lse = tl.load(lse + query_ids, is_real, other=-_MASKED)
    q_grad_lse = tl.load(grad_lse + query_ids, is_real, other=0.0)
    return q, q_skip, q_lse, q_grad_lse


@triton.jit
def backward_update_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    queries: tl.tensor,
    skip: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    accumulator: tl.tensor,
    slots: tl.tensor,
    grad_lookups: tl.tensor,
    adagrad: tl.tensor,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program sums the gradient of `ROWS` rows of one block over all its queries, and updates those rows.

    While a chunk of queries is used, the next is on its way, and so are the ids of the one after that.
    """
    start, size, first, count = _load_work(work)
    if size > 0:
        row_range = tl.arange(0, ROWS)
        query_range = tl.arange(0, QUERIES)
        block_order = order + first
        row_ids = start + row_range
        is_real = row_range < size
        query_ids = tl.load(block_order + query_range, query_range < count, other=0)
        rows = _load_rows(weight, row_ids, is_real, DIM, PADDED_DIM)
        old_accumulated = tl.load(accumulator + row_ids, is_real, other=0.0)
        slot = tl.load(slots + row_ids, is_real, other=-1)
        biases = tl.load(bias + row_ids, is_real, other=_MASKED)
        next_chunk = _load_queries(
            queries, skip, lse, grad_lse, query_ids, query_range < count, DIM, PADDED_DIM
        )
        query_ids = tl.load(block_order + QUERIES + query_range, QUERIES + query_range < count, other=0)
        grad_rows = _load_rows(grad_lookups, slot, slot >= 0, DIM, PADDED_DIM)
        cast_rows = rows.to(queries.dtype.element_ty)

        for chunk_start in range(0, count, QUERIES):
            q, q_skip, q_lse, q_grad_lse = next_chunk
            next_range = chunk_start + QUERIES + query_range
            next_chunk = _load_queries(
                queries, skip, lse, grad_lse, query_ids, next_range < count, DIM, PADDED_DIM
            )
            query_ids = tl.load(block_order + QUERIES + next_range, QUERIES + next_range < count, other=0)

            logits = tl.dot(cast_rows, tl.trans(q), input_precision="ieee") + biases[:, None]
            grad_logits = tl.exp(logits - q_lse[None, :]) * q_grad_lse[None, :]  # [ROWS, QUERIES]
            is_kept = row_range[:, None] != (q_skip - start).to(tl.int32)[None, :]
            grad_logits = tl.where(is_kept, grad_logits, 0.0)
            grad_rows = tl.dot(grad_logits.to(q.dtype), q, grad_rows, input_precision="ieee")

        _update_rows(
            weight,
            accumulator,
            slots,
            adagrad,
            row_ids,
            is_real,
            rows,
            old_accumulated,
            grad_rows,
            DIM,
            PADDED_DIM,
        )


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    weight: tl.tensor,
    accumulator: tl.tensor,
    slots: tl.tensor,
    grad_lookups: tl.tensor,
    adagrad: tl.tensor,
    lookup_rows: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes `ROWS` of `lookup_rows` [count]. Only the look-up that owns a row's slot updates it."""
    lookup = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_ids = tl.load(lookup_rows + lookup, lookup < count, other=0)
    owns_slot = tl.load(slots + row_ids, lookup < count, other=-1) == lookup
    rows = _load_rows(weight, row_ids, owns_slot, DIM, PADDED_DIM)
    old_accumulated = tl.load(accumulator + row_ids, owns_slot, other=0.0)
    grad_rows = _load_rows(grad_lookups, lookup, owns_slot, DIM, PADDED_DIM)
    _update_rows(
        weight,
        accumulator,
        slots,
        adagrad,
        row_ids,
        owns_slot,
        rows,
        old_accumulated,
        grad_rows,
        DIM,
        PADDED_DIM,
    )


@triton.jit
def log_softmax_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    queries: tl.tensor,
    query_ids: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes one pair of `log_softmaxes`. It stores the logits in `out`, and then shifts them."""
    pair = tl.program_id(0)
    column = tl.arange(0, PADDED_DIM)
    start = tl.load(starts + pair)
    offset = tl.load(offsets + pair)
    size = (tl.load(offsets + pair + 1) - offset).to(tl.int32)
    q = tl.load(queries + tl.load(query_ids + pair) * DIM + column, column < DIM, other=0.0)

    # An online softmax for each of the ROWS positions in a chunk. They are combined after the loop.
    max_logits = tl.full((ROWS,), _MASKED, tl.float32)
    sums = tl.zeros((ROWS,), tl.float32)
    for chunk_start in range(0, size, ROWS):
        in_group = chunk_start + tl.arange(0, ROWS)
        rows = _load_rows(weight, start + in_group, in_group < size, DIM, PADDED_DIM).to(tl.float32)
        logits = tl.sum(rows * q[None, :], 1)
        logits += tl.load(bias + start + in_group, in_group < size, other=_MASKED)
        tl.store(out + offset + in_group, logits, in_group < size)
        new_max = tl.maximum(max_logits, logits)
        sums = sums * tl.exp(max_logits - new_max) + tl.exp(logits - new_max)
        max_logits = new_max
    max_logit = tl.max(max_logits, 0)
    lse = max_logit + tl.log(tl.sum(sums * tl.exp(max_logits - max_logit), 0))

    for chunk_start in range(0, size, ROWS):
        in_group = chunk_start + tl.arange(0, ROWS)
        tl.debug_barrier()  # other threads than those that wrote a logit may read it
        logits = tl.load(out + offset + in_group, in_group < size)
        tl.debug_barrier()
        tl.store(out + offset + in_group, logits - lse + tl.load(bounds + pair), in_group < size)
