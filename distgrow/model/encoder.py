"""The built-in encoder: a causal, pre-norm Transformer with rotary positions (RoPE)."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.model.dropout import KeyedDropout
from distgrow.model.ops import Ops, plain_ops

EXPANSION = 2  # of the width, inside a block's feed-forward layer
_ROPE_BASE = 1000.0


class Block(nn.Module):
    """The weights of one Transformer block. Its layer norms have none, since a matrix follows each."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.qkv = _linear_weight(3 * dim, dim)
        self.out_proj = _linear_weight(dim, dim)
        self.up = _linear_weight(EXPANSION * dim, dim)
        self.down = _linear_weight(dim, EXPANSION * dim)


class Encoder(nn.Module):
    """A Transformer over rows of events, in which each row may hold several users' segments."""

    rope: Tensor
    is_capturable = True

    def __init__(self, settings: ModelSettings, ops: Ops | None = None) -> None:
        super().__init__()
        self.ops = ops or plain_ops()
        self.heads = settings.heads
        dim = settings.dim
        self.conv_weight = (
            nn.Parameter(torch.zeros(settings.convolution, dim)) if settings.convolution else None
        )
        self.blocks = nn.ModuleList(Block(dim) for _ in range(settings.layers))
        self.dropout = KeyedDropout(settings.dropout, dim)
        self.register_buffer("rope", _rope_table(settings.history, dim // settings.heads), persistent=False)

    def forward(
        self, x: Tensor, segments: IndexArray, keys: IndexArray | None = None, last: bool = False
    ) -> Tensor:
        """Inputs [rows, length, dim] → user vectors at every position, or with `last` [rows, 1, dim].

        A position sees itself and the earlier positions of its segment. `segments` and `keys` are
        [rows, length]. Dropout acts only when given `keys`.
        """
        ops = self.ops
        rows, length, _ = x.shape
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        mask = ops.attention_mask(segments, x)

        # `stream` is the residual stream, and `x` its layer norm.
        _, x = ops.add_norm(None, x, None)
        stream, x = ops.add_norm(None, x, self.dropout.masks(keys, 0))
        if self.conv_weight is not None:
            stream, x = ops.add_norm(stream, _causal_convolution(x, self.conv_weight, segments), None)
        for number, block in enumerate(self.blocks, 1):
            assert isinstance(block, Block)
            wanted = 1 if last and number == len(self.blocks) else length
            if wanted < length:
                stream = stream[:, -wanted:]
            qkv = F.linear(x, block.qkv).view(rows, length, 3, self.heads, -1)
            change = F.linear(ops.attend(qkv, self.rope, mask, wanted), block.out_proj)
            stream, x = ops.add_norm(stream, change, self.dropout.masks(keys, 2 * number - 1))
            change = F.linear(F.gelu(F.linear(x, block.up)), block.down)
            stream, x = ops.add_norm(stream, change, self.dropout.masks(keys, 2 * number))
        return x


def _linear_weight(outputs: int, inputs: int) -> nn.Parameter:
    """Uniform within ±1/√inputs, as in `nn.Linear`."""
    return nn.Parameter((2 * torch.rand(outputs, inputs) - 1) / inputs**0.5)


def _rope_table(length: int, width: int) -> Tensor:
    """[length, 2, width]: cosines, and sines with the sign that each number's neighbour gets."""
    frequencies = (_ROPE_BASE ** -(torch.arange(0, width, 2) / width)).repeat_interleave(2)
    signs = torch.tensor([-1, 1]).repeat(width // 2)
    angles = torch.arange(length)[:, None] * frequencies * signs
    # Queries and keys are both multiplied by the table, so it carries attention's 1/√width too.
    return torch.stack([angles.cos(), angles.sin()], 1) * width**-0.25


def _causal_convolution(x: Tensor, weight: Tensor, segments: IndexArray) -> Tensor:
    """Σ weight[k] · (the input k + 1 positions earlier, if that is in the same segment)."""
    length = x.shape[1]
    reach = len(weight)
    segment = upload(segments, x.device)
    padded_x = F.pad(x, (0, 0, reach, 0))
    padded_segment = F.pad(segment.long(), (reach, 0), value=-1)
    terms = []
    for start, factors in enumerate(weight.to(x.dtype).flip(0)):
        window = slice(start, start + length)
        is_same_segment = padded_segment[:, window] == segment
        terms.append(padded_x[:, window] * (is_same_segment[..., None] * factors))
    return functools.reduce(torch.add, terms)
