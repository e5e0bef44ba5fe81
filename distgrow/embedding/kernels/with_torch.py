"""`Kernels` as batched matrix products over padded tiles: any device, and the fastest for wide clusters."""

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of, ranges
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Blocks, Tile, tiles
from distgrow.embedding.kernels.interface import AdagradArgs, ScoreInputs, Shard
from distgrow.jit.constants import DITHER, MASKED

_UPPER_HALF = -0x10000  # 0xFFFF0000 as an int32


def score(shard: Shard, inputs: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Log-sum-exps [queries] and mean rows [queries, dim]: see `Kernels.score`."""
    count, dim = inputs.queries.shape
    mean = shard.bias.new_zeros(count, dim)
    lse = shard.bias.new_full((count,), MASKED)
    for tile in tiles(blocks, mean.device, dim):
        logits, _, rows = _tile_logits(shard, inputs, tile)
        max_logit = logits.amax(2, keepdim=True)
        exponentials = logits.sub_(max_logit).exp_()
        sum_exp = exponentials.sum(2, keepdim=True)
        query_ids = tile.upload(tile.queries[tile.real_queries])
        tile_lse = (max_logit + sum_exp.log())[..., 0]
        lse.index_copy_(0, query_ids, tile.unpad(tile_lse, tile.real_queries))
        tile_mean = (exponentials.to(rows.dtype) @ rows) / sum_exp
        mean.index_copy_(0, query_ids, tile.unpad(tile_mean, tile.real_queries))
    return lse, mean


def gradient(shard: Shard, inputs: ScoreInputs, blocks: Blocks, lse: Tensor, grad_lse: Tensor) -> Tensor:
    """The gradient [rows, dim] of the blocks' rows: see `Kernels.gradient`."""
    dim = shard.weight.shape[1]
    block_offsets = offsets_of(blocks.size)
    grad_rows = shard.bias.new_zeros(block_offsets[-1], dim)
    for tile in tiles(blocks, grad_rows.device, dim):
        logits, queries, _ = _tile_logits(shard, inputs, tile)
        query_ids = tile.upload(tile.queries)
        tile_grad_lse = grad_lse[query_ids] * tile.upload(tile.real_queries)  # zero for the padding
        scaled_queries = (queries * tile_grad_lse[..., None]).to(queries.dtype)
        probabilities = logits.sub_(lse[query_ids][..., None]).exp_().to(queries.dtype)
        tile_grad = probabilities.mT @ scaled_queries  # [blocks, rows, dim]
        # Added, not copied: the queries of a busy block are spread over several tiles.
        positions = tile.upload(ranges(block_offsets[tile.block_ids], tile.blocks.size))
        grad_rows.index_add_(0, positions, tile.unpad(tile_grad, tile.real_rows).float())
    return grad_rows


def update(
    weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, args: AdagradArgs
) -> None:
    """An Adagrad step on some rows, given their gradient [rows, dim]: see `Kernels.update`."""
    row_ids = upload(rows, weight.device)
    norms = torch.linalg.vector_norm(gradient, dim=1) * args.grad_scale
    accumulated = accumulator[row_ids] + norms**2 / weight.shape[1]
    accumulator.index_copy_(0, row_ids, accumulated)
    step_sizes = args.lr * args.grad_scale * (accumulated + args.floor).rsqrt()
    updated = weight.index_select(0, row_ids).float()
    updated.mul_(args.decay).addcmul_(gradient, -step_sizes[:, None])
    if weight.dtype == torch.bfloat16:
        updated = _round_stochastically(updated, row_ids, int(args.rounding_seed))
    weight.index_copy_(0, row_ids, updated)


def _tile_logits(shard: Shard, inputs: ScoreInputs, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's logits [blocks, queries, rows], queries [blocks, queries, dim] and rows [blocks, rows, dim].

    Rows that are padding, and those that a query skips, get the logit `MASKED`.
    """
    queries = inputs.queries[tile.upload(tile.queries)]
    rows = tile.take(shard.weight).to(queries.dtype)
    logits = (queries @ rows.mT).float()
    logits.add_(tile.take_scalars(shard.bias, MASKED))

    skip_column = inputs.skip[tile.queries] - tile.blocks.start[:, None]
    is_in_block = (skip_column >= 0) & (skip_column < tile.blocks.size[:, None])
    skipping = np.flatnonzero(is_in_block)
    if len(skipping):
        flat_indices = skipping * logits.shape[2] + skip_column.flat[skipping]
        logits.view(-1).index_fill_(0, tile.upload(flat_indices), MASKED)
    return logits, queries, rows


def _round_stochastically(values: Tensor, row_ids: Tensor, rounding_seed: int) -> Tensor:
    """fp32 [rows, dim] → bf16, as `AdagradArgs` describes."""
    dim = values.shape[1]
    flat_indices = row_ids[:, None] * dim + torch.arange(dim, device=values.device)
    noise = (flat_indices * DITHER + rounding_seed) & 0xFFFF
    bits = values.view(torch.int32) + noise.int()
    truncated = (bits & _UPPER_HALF).view(torch.float32)
    # The noise could carry out of a NaN's bits, and make it a number.
    return torch.where(values.isnan(), values, truncated).bfloat16()
