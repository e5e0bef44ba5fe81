"""What the network does between its matrix products, in plain torch, for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.distributed.transfer import IndexArray, upload
from distgrow.model.dropout import Masks


def path_sums(top_vectors: Tensor, top: IndexArray, vectors: Tensor, places: IndexArray) -> Tensor:
    """[items, dim]: each item's row `top` of `top_vectors`, plus its rows `places` of `vectors`.

    `top` is [items], and `places` [items, levels].
    """
    device = top_vectors.device
    total = top_vectors.index_select(0, upload(top, device))
    for level in range(places.shape[1]):
        total = total + vectors.index_select(0, upload(places[:, level], device))
    return total


def path_logits(queries: Tensor, vectors: Tensor, places: IndexArray) -> Tensor:
    """[items]: the sum over levels of each query [items, levels, dim] times its row `places` of `vectors`."""
    rows = vectors.index_select(0, upload(places.ravel(), vectors.device))
    return (queries * rows.view(queries.shape)).sum((1, 2))


def add_norm(stream: Tensor | None, change: Tensor, masks: Masks | None) -> tuple[Tensor, Tensor]:
    """Add a change, after dropout, to the residual stream. Returns the new stream and its layer norm."""
    if masks is not None:
        change = masks.apply(change)
    stream = change if stream is None else stream + change
    return stream, F.layer_norm(stream, stream.shape[-1:]).to(stream.dtype)


def attention_mask(segments: IndexArray, like: Tensor) -> Tensor:
    """[rows, 1, length, length]: 0 where a position sees another, which is up to itself in its own segment.

    Elsewhere it is −inf.
    """
    segment = upload(segments, like.device)
    is_visible = (segment[:, :, None] == segment[:, None, :]).tril_()
    return like.new_full(is_visible.shape, -torch.inf).masked_fill_(is_visible, 0)[:, None]


def attend(qkv: Tensor, rope: Tensor, mask: Tensor, wanted: int) -> Tensor:
    """[rows, length, 3, heads, width] → [rows, wanted, dim]: attention at the last `wanted` positions.

    `rope` [positions, 2, width] holds RoPE's cosines and signed sines, and attention's scale.
    """
    _, length, _, heads, width = qkv.shape
    cos, sin = rope[:length].to(qkv.dtype).unbind(1)
    # As a matrix product, swapping neighbours is far faster than any strided copy.
    identity = torch.eye(width, dtype=qkv.dtype, device=qkv.device)
    swap_pairs = identity.view(-1, 2, width).flip(1).view(width, width)
    query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
    query = torch.addcmul(query * cos, query @ swap_pairs, sin)
    key = torch.addcmul(key * cos, key @ swap_pairs, sin)
    # At these lengths two plain products beat torch's fused attention kernels on a CPU.
    weights = (query[:, :, -wanted:] @ key.mT + mask[:, :, -wanted:]).softmax(3)
    return (weights @ value).transpose(1, 2).reshape(-1, wanted, heads * width)
