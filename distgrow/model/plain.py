"""What the network does between its matrix products, in plain torch, for any device."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.distributed.transfer import upload
from distgrow.model.dropout import Masks


def path_sums(tops: Tensor, top: np.ndarray, vectors: Tensor, places: np.ndarray) -> Tensor:
    """[items, dim]: each item's row `top` of `tops`, plus its rows `places` [items, levels] of `vectors`."""
    x = tops.index_select(0, upload(top, tops.device))
    for column in places.T:
        x = x + vectors.index_select(0, upload(column, tops.device))
    return x


def path_logits(queries: Tensor, vectors: Tensor, places: np.ndarray) -> Tensor:
    """[items]: the sum over levels of each query [items, levels, dim] times its row of `vectors`."""
    rows = vectors.index_select(0, upload(places.ravel(), vectors.device))
    return (queries * rows.view(queries.shape)).sum((1, 2))


def add_norm(stream: Tensor | None, change: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
    """Add a change, after dropout, to the residual stream. Returns the stream and its layer norm."""
    if masks is not None:
        pool = masks.pool.to(change.dtype)
        change = change * pool.index_select(0, upload(masks.chosen, change.device)).view_as(change)
    stream = change if stream is None else stream + change
    return stream, F.layer_norm(stream, stream.shape[-1:]).to(stream.dtype)


def visibility(user: np.ndarray, like: Tensor) -> Any:
    """What `attend` needs to know of which position may see which."""
    same = upload(user, like.device)
    visible = (same[:, :, None] == same[:, None, :]).tril_()
    return like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)[:, None]


def attend(qkv: Tensor, turns: Tensor, visible: Any, wanted: int) -> Tensor:
    """[rows, length, 3, heads, width] → [rows, wanted, dim], for the last `wanted` positions.

    `turns` [positions, 2, width] holds RoPE's cosines and signed sines.
    """
    length, heads, width = qkv.shape[1], *qkv.shape[3:]
    cos, sin = turns[:length].to(qkv.dtype).unbind(1)
    # As a matrix product, swapping neighbours is far faster than any strided copy.
    swap = torch.eye(width, dtype=qkv.dtype, device=qkv.device).view(-1, 2, width).flip(1).view(width, width)
    query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
    query, key = (torch.addcmul(x * cos, x @ swap, sin) for x in (query, key))
    # At these lengths two plain products beat the fused attention kernels on a CPU.
    weights = (query[:, :, -wanted:] @ key.mT + visible[:, :, -wanted:]).softmax(3)
    return (weights @ value).transpose(1, 2).reshape(-1, wanted, heads * width)
