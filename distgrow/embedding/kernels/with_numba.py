"""`FusedKernels` as loops over ragged blocks, each finished while it is in cache: CPUs and narrow clusters.

The compiled functions share these arguments:

    weight, bias    [rows]             the shard
    queries, skip   [queries]          the `ScoreInputs`
    blocks          [blocks, 4]        the `start`, `size`, `first` and `count` of `Blocks`
    order           [queries]          the `order` of `Blocks`
    thread_offsets  [threads + 1]      thread t takes `blocks[thread_offsets[t] : thread_offsets[t + 1]]`
    lse, grad_lse   [queries]          the log-sum-exps and their gradient
    adagrad         [5]                from `_pack_adagrad`
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels.interface import AdagradArgs, ScoreInputs, Shard, SparseGrad
from distgrow.jit.annotations import FloatArray, IntArray, RowArray, Vector
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.constants import MASKED
from distgrow.jit.rows import rows_of
from distgrow.jit.simd import VECTOR_WIDTH, load, prefetch, reduce_sum, store, store_stochastic, zero_vector
from distgrow.jit.softmax import NO_ROW, compute_logits, exp_and_sum, weighted_sum

_QUERY_CHUNK = 32  # queries of a block whose probabilities are held at a time
_ROW_READ_COST = 3  # reading a row takes about as long as scoring it for this many queries
_START, _SIZE = range(2)  # columns of `blocks`
_STEP_SIZE, _DECAY, _SQUARE_SCALE, _FLOOR, _ROUNDING_SEED = range(5)  # entries of `adagrad`


class _SharedArguments(NamedTuple):
    """The first arguments of every kernel that goes over blocks."""

    weight: RowArray
    bias: FloatArray
    queries: RowArray
    skip: IntArray
    blocks: IntArray
    order: IntArray
    thread_offsets: IntArray


def _shared_arguments(shard: Shard, inputs: ScoreInputs, blocks: Blocks) -> _SharedArguments:
    threads = torch.get_num_threads()
    cumulative_cost = offsets_of(blocks.size * (blocks.count + _ROW_READ_COST))
    equal_costs = np.arange(threads + 1) * cumulative_cost[-1] // threads
    return _SharedArguments(
        weight=rows_of(shard.weight),
        bias=shard.bias.numpy(),
        queries=rows_of(inputs.queries),
        skip=inputs.skip,
        blocks=np.stack([blocks.start, blocks.size, blocks.first, blocks.count], 1),
        order=blocks.order,
        thread_offsets=np.searchsorted(cumulative_cost, equal_costs),
    )


def _pack_adagrad(args: AdagradArgs, dim: int) -> FloatArray:
    """With `grad_scale` folded into the two factors that the unscaled gradient meets."""
    step_size = args.lr * args.grad_scale
    square_scale = args.grad_scale**2 / dim
    return np.array([step_size, args.decay, square_scale, args.floor, args.rounding_seed], np.float32)


def score(shard: Shard, inputs: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Log-sum-exps [queries] and mean rows [queries, dim]: see `Kernels.score`."""
    count = len(inputs.queries)
    lse = torch.full((count,), MASKED)
    mean = torch.empty(inputs.queries.shape)
    if blocks.count.sum() < count:  # the kernel leaves out the queries that are in no block
        mean.zero_()
    _score_kernel(*_shared_arguments(shard, inputs, blocks), lse.numpy(), rows_of(mean))
    return lse, mean


def gradient(shard: Shard, inputs: ScoreInputs, blocks: Blocks, lse: Tensor, grad_lse: Tensor) -> Tensor:
    """The gradient [rows, dim] of the blocks' rows: see `Kernels.gradient`."""
    block_offsets = offsets_of(blocks.size)
    grad_rows = torch.empty(block_offsets[-1], shard.weight.shape[1])
    shared = _shared_arguments(shard, inputs, blocks)
    _gradient_kernel(*shared, lse.numpy(), grad_lse.numpy(), block_offsets, rows_of(grad_rows))
    return grad_rows


def update(
    weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, args: AdagradArgs
) -> None:
    """An Adagrad step on some rows, given their gradient [rows, dim]: see `Kernels.update`."""
    adagrad = _pack_adagrad(args, weight.shape[1])
    _update_kernel(rows_of(weight), accumulator.numpy(), rows, rows_of(gradient), adagrad)


def fused_backward_update(shard: Shard, grad: SparseGrad, args: AdagradArgs) -> None:
    """`gradient` and `update` in one pass: see `FusedKernels.fused_backward_update`."""
    rows, dim = shard.weight.shape
    shared = _shared_arguments(shard, grad.inputs, grad.blocks)
    threads = len(shared.thread_offsets) - 1
    largest_block = grad.blocks.size.max(initial=1)
    scratch = rows_of(torch.empty(threads, largest_block, dim)).reshape(threads, -1)
    lookup_offsets = np.searchsorted(grad.lookup_rows, np.append(grad.blocks.start, rows))
    _backward_update_kernel(
        *shared,
        grad.lse.numpy(),
        grad.grad_lse.numpy(),
        scratch,
        lookup_offsets,
        grad.lookup_rows,
        grad.lookup_positions,
        rows_of(grad.grad_lookups),
        shard.accumulator.numpy(),
        _pack_adagrad(args, dim),
    )


@parallel_kernel
def _score_kernel(
    weight: RowArray,
    bias: FloatArray,
    queries: RowArray,
    skip: IntArray,
    blocks: IntArray,
    order: IntArray,
    thread_offsets: IntArray,
    lse: FloatArray,
    mean: RowArray,
) -> None:
    """Fill `lse` and `mean` [queries] for the queries of all blocks."""
    for thread in numba.prange(len(thread_offsets) - 1):
        own_blocks = blocks[thread_offsets[thread] : thread_offsets[thread + 1]]
        _score_blocks(weight, bias, queries, skip, own_blocks, order, lse, mean)


@numba.njit(**HELPER)
def _score_blocks(
    weight: RowArray,
    bias: FloatArray,
    queries: RowArray,
    skip: IntArray,
    blocks: IntArray,
    order: IntArray,
    lse: FloatArray,
    mean: RowArray,
) -> None:
    for block in range(len(blocks)):
        start, size, first, count = blocks[block]
        buffer = np.empty(size + VECTOR_WIDTH, np.float32)  # logits first, then their exponentials
        next_block = min(block + 1, len(blocks) - 1)
        prefetch_start = blocks[next_block, _START]
        for position in range(first, first + count):
            query_id = order[position]
            query = load(queries, query_id)
            max_logit = compute_logits(query, weight, bias, start, size, skip[query_id], buffer)
            sum_exp = exp_and_sum(buffer, size, max_logit, buffer)
            lse[query_id] = max_logit + np.log(sum_exp)
            row_sum = weighted_sum(buffer, weight, start, size, prefetch_start)
            store(mean, query_id, row_sum * (np.float32(1) / sum_exp))
            prefetch_start = NO_ROW  # the block's first query has fetched the next block


@parallel_kernel
def _gradient_kernel(
    weight: RowArray,
    bias: FloatArray,
    queries: RowArray,
    skip: IntArray,
    blocks: IntArray,
    order: IntArray,
    thread_offsets: IntArray,
    lse: FloatArray,
    grad_lse: FloatArray,
    block_offsets: IntArray,
    grad_rows: RowArray,
) -> None:
    """Fill `grad_rows`, in which block b's rows begin at `block_offsets[b]`."""
    for thread in numba.prange(len(thread_offsets) - 1):
        for block in range(thread_offsets[thread], thread_offsets[thread + 1]):
            out = grad_rows[block_offsets[block] :]
            _block_gradient(weight, bias, queries, skip, blocks[block], order, lse, grad_lse, out)


@numba.njit(**HELPER)
def _block_gradient(
    weight: RowArray,
    bias: FloatArray,
    queries: RowArray,
    skip: IntArray,
    block: IntArray,
    order: IntArray,
    lse: FloatArray,
    grad_lse: FloatArray,
    out: RowArray,
) -> None:
    """Write the gradient of one block's rows to `out[:size]`."""
    start, size, first, count = block
    grad_logits = np.empty((min(count, _QUERY_CHUNK), size + VECTOR_WIDTH), np.float32)  # [queries, rows]
    # A block without queries takes one pass too, which writes zeros.
    for chunk_start in range(0, max(count, 1), _QUERY_CHUNK):
        chunk_size = min(_QUERY_CHUNK, count - chunk_start)

        # grad_logits = grad_lse · softmax(logits)
        for i in range(chunk_size):
            query_id = order[first + chunk_start + i]
            buffer = grad_logits[i]
            compute_logits(load(queries, query_id), weight, bias, start, size, skip[query_id], buffer)
            exp_and_sum(buffer, size, lse[query_id], buffer)
            for row in range(0, size, VECTOR_WIDTH):
                store(buffer, row, load(buffer, row) * grad_lse[query_id])

        # out += grad_logitsᵀ · queries. Two rows share each query's load, and an odd one out is done twice.
        for row in range(0, size, 2):
            next_row = min(row + 1, size - 1)
            if chunk_start == 0:
                grad_row = zero_vector(out)
                grad_next_row = zero_vector(out)
            else:
                grad_row = load(out, row)
                grad_next_row = load(out, next_row)
            for i in range(chunk_size):
                query = load(queries, order[first + chunk_start + i])
                grad_row += query * grad_logits[i, row]
                grad_next_row += query * grad_logits[i, next_row]
            store(out, row, grad_row)
            store(out, next_row, grad_next_row)


@parallel_kernel
def _update_kernel(
    weight: RowArray, accumulator: FloatArray, rows: IntArray, gradient: RowArray, adagrad: FloatArray
) -> None:
    """Update each of the distinct `rows` with its row of `gradient`."""
    for i in numba.prange(len(rows)):
        _update_row(weight, accumulator, rows[i], load(gradient, i), adagrad)


@numba.njit(**INLINE)
def _update_row(
    weight: RowArray, accumulator: FloatArray, row: int, grad: Vector, adagrad: FloatArray
) -> None:
    accumulator[row] += reduce_sum(grad * grad) * adagrad[_SQUARE_SCALE]
    decayed = load(weight, row) * adagrad[_DECAY]
    step_size = adagrad[_STEP_SIZE] / np.sqrt(accumulator[row] + adagrad[_FLOOR])
    store_stochastic(weight, row, decayed - grad * step_size, np.int64(adagrad[_ROUNDING_SEED]))


@parallel_kernel
def _backward_update_kernel(
    weight: RowArray,
    bias: FloatArray,
    queries: RowArray,
    skip: IntArray,
    blocks: IntArray,
    order: IntArray,
    thread_offsets: IntArray,
    lse: FloatArray,
    grad_lse: FloatArray,
    scratch: RowArray,
    lookup_offsets: IntArray,
    lookup_rows: IntArray,
    lookup_positions: IntArray,
    grad_lookups: RowArray,
    accumulator: FloatArray,
    adagrad: FloatArray,
) -> None:
    """Update the rows of all blocks. `scratch` [threads, largest block] holds one block's gradient a thread.

    The look-ups in block b are those from `lookup_offsets[b]` to `lookup_offsets[b + 1]`. Look-up n adds
    `grad_lookups[lookup_positions[n]]` to the gradient of the row `lookup_rows[n]`.
    """
    for thread in numba.prange(len(thread_offsets) - 1):
        for block in range(thread_offsets[thread], thread_offsets[thread + 1]):
            grad_block = scratch[thread]
            start = blocks[block, _START]
            next_block = min(block + 1, len(blocks) - 1)
            next_start = blocks[next_block, _START]
            _block_gradient(weight, bias, queries, skip, blocks[block], order, lse, grad_lse, grad_block)
            for lookup in range(lookup_offsets[block], lookup_offsets[block + 1]):
                row_in_block = lookup_rows[lookup] - start
                grad_lookup = load(grad_lookups, lookup_positions[lookup])
                store(grad_block, row_in_block, load(grad_block, row_in_block) + grad_lookup)
            for i in range(blocks[block, _SIZE]):
                prefetch(weight, next_start + i)
                _update_row(weight, accumulator, start + i, load(grad_block, i), adagrad)
