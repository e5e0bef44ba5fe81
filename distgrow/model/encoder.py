"""A causal, pre-norm Transformer with rotary positions (RoPE), over rows that may hold several users."""

import functools
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.model.dropout import KeyedDropout

EXPANSION = 2


class Block(nn.Module):
    """Its layer norms have no weights, since a matrix follows each."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        shapes = (3 * dim, dim), (dim, dim), (EXPANSION * dim, dim), (dim, EXPANSION * dim)
        self.qkv, self.mix, self.up, self.down = (
            nn.Parameter((2 * torch.rand(shape) - 1) / shape[1] ** 0.5) for shape in shapes
        )


def _convolved(x: Tensor, taps: Tensor, user: IndexArray) -> Tensor:
    """Σ taps[k] · (the same user's input k + 1 events earlier)."""
    length, reach, same = x.shape[1], len(taps), upload(user, x.device)
    earlier, owner = F.pad(x, (0, 0, reach, 0)), F.pad(same.long(), (reach, 0), value=-1)
    parts = (
        earlier[:, at : at + length] * ((owner[:, at : at + length] == same)[..., None] * tap)
        for at, tap in enumerate(taps.to(x.dtype).flip(0))
    )
    return functools.reduce(torch.add, parts)


class Encoder(nn.Module):
    turns: Tensor

    def __init__(self, settings: ModelSettings, fused: bool = False) -> None:
        """`fused` takes the Numba kernels, which run on CPUs only."""
        super().__init__()
        self.heads = settings.heads
        self._kernels = "distgrow.model.fused" if fused else "distgrow.model.plain"
        length, dim = settings.history, settings.dim
        width, reach = dim // settings.heads, settings.convolution
        self.taps = nn.Parameter(torch.zeros(reach, dim)) if reach else None
        self.blocks = nn.ModuleList(Block(dim) for _ in range(settings.layers))
        self.dropout = KeyedDropout(settings.dropout, dim)
        speeds = (1000.0 ** -(torch.arange(0, width, 2) / width)).repeat_interleave(2)
        angles = torch.arange(length)[:, None] * speeds * torch.tensor([-1, 1]).repeat(width // 2)
        # Queries and keys both pass through `turns`, so it carries attention's 1/√width too.
        turns = torch.stack([angles.cos(), angles.sin()], 1) * width**-0.25
        self.register_buffer("turns", turns, persistent=False)

    @property
    def kernels(self) -> ModuleType:
        """Kept by its name, since a module cannot be pickled."""
        return import_module(self._kernels)

    def forward(
        self, x: Tensor, user: IndexArray, keys: IndexArray | None = None, last: bool = False
    ) -> Tensor:
        """Embeddings [rows, length, dim] → user vectors at every position, or only at the `last`.

        A position attends to the earlier ones in its run of equal `user`. Dropout acts when given `keys`.
        """
        kind, (rows, length, _), masks = x.device.type, x.shape, self.dropout.masks
        if torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        add_norm, visible = self.kernels.add_norm, self.kernels.visibility(user, x)
        stream, x = add_norm(None, add_norm(None, x, None)[1], masks(keys, 0))
        if self.taps is not None:
            stream, x = add_norm(stream, _convolved(x, self.taps, user), None)
        for number, block in enumerate(self.blocks, 1):
            assert isinstance(block, Block)
            wanted = 1 if last and number == len(self.blocks) else length
            qkv = F.linear(x, block.qkv).view(rows, length, 3, self.heads, -1)
            change = F.linear(self.kernels.attend(qkv, self.turns, visible, wanted), block.mix)
            stream = stream if wanted == length else stream[:, -wanted:]
            stream, x = add_norm(stream, change, masks(keys, 2 * number - 1))
            change = F.linear(F.gelu(F.linear(x, block.up)), block.down)
            stream, x = add_norm(stream, change, masks(keys, 2 * number))
        return x
