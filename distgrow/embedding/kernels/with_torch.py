"""The kernels as batched matrix products over padded tiles: any device, and the fastest for wide clusters."""

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of, ranges
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Blocks, Tile, tiles
from distgrow.embedding.kernels import AdagradArgs, ScoreInputs, Shard
from distgrow.jit.constants import DITHER, MASKED


def _logits(shard: Shard, request: ScoreInputs, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    queries = request.queries[tile.up(tile.queries)]
    rows = tile.take(shard.weight).to(queries.dtype)
    logits = (queries @ rows.mT).float().add_(tile.take_scalars(shard.bias, MASKED))
    column = request.skip[tile.queries] - tile.blocks.start[:, None]
    skipping = np.flatnonzero((column >= 0) & (column < tile.blocks.size[:, None]))
    if len(skipping):
        logits.view(-1).index_fill_(0, tile.up(skipping * logits.shape[2] + column.flat[skipping]), MASKED)
    return logits, queries, rows


def score(shard: Shard, request: ScoreInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
    mean = shard.bias.new_zeros(request.queries.shape)
    lse = mean.new_full((len(mean),), MASKED)
    for tile in tiles(blocks, mean.device, mean.shape[1]):
        logits, _, rows = _logits(shard, request, tile)
        peak = logits.amax(2, keepdim=True)
        total = logits.sub_(peak).exp_().sum(2, keepdim=True)
        places = tile.up(tile.queries[tile.real_queries])
        lse.index_copy_(0, places, tile.unpad((peak + total.log())[..., 0], tile.real_queries))
        mean.index_copy_(0, places, tile.unpad(logits.to(rows.dtype) @ rows / total, tile.real_queries))
    return lse, mean


def gradient(shard: Shard, request: ScoreInputs, blocks: Blocks, lse: Tensor, scale: Tensor) -> Tensor:
    slots = offsets_of(blocks.size)
    result = shard.bias.new_zeros(slots[-1], shard.weight.shape[1])
    for tile in tiles(blocks, result.device, result.shape[1]):
        logits, queries, _ = _logits(shard, request, tile)
        places = tile.up(tile.queries)
        scaled = queries * (scale[places] * tile.up(tile.real_queries))[..., None]
        part = logits.sub_(lse[places][..., None]).exp_().to(queries.dtype).mT @ scaled.to(queries.dtype)
        places = tile.up(ranges(slots[tile.which], tile.blocks.size))
        result.index_add_(0, places, tile.unpad(part, tile.real_rows).float())
    return result


def update(
    weight: Tensor, accumulator: Tensor, rows: np.ndarray, gradient: Tensor, step: AdagradArgs
) -> None:
    places = upload(rows, weight.device)
    moments = (
        accumulator[places]
        + (torch.linalg.vector_norm(gradient, dim=1) * step.grad_scale) ** 2 / weight.shape[1]
    )
    accumulator.index_copy_(0, places, moments)
    rate = step.lr * step.grad_scale * (moments + step.floor).rsqrt()
    new = weight.index_select(0, places).float().mul_(step.decay).addcmul_(gradient, -rate[:, None])
    if weight.dtype == torch.bfloat16:
        place = places[:, None] * new.shape[1] + torch.arange(new.shape[1], device=new.device)
        bits = new.view(torch.int32) + (place * DITHER + int(step.rounding_seed) & 0xFFFF).int()
        new = torch.where(new.isnan(), new, (bits & -0x10000).view(torch.float32)).bfloat16()
    weight.index_copy_(0, places, new)
