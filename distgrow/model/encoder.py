"""A causal, pre-norm Transformer with rotary positions (RoPE), over rows that may hold several users."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.catalog.team import upload
from distgrow.config import ModelSettings, chosen
from distgrow.model.dropout import KeyedDropout

EXPANSION = 2


class Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.query_key, self.value = nn.Linear(dim, 2 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.mix = nn.Linear(dim, dim, bias=False)
        self.up, self.down = (
            nn.Linear(dim, EXPANSION * dim, bias=False),
            nn.Linear(EXPANSION * dim, dim, bias=False),
        )

    def attend(self, x: Tensor, turns: Tensor, mask: Tensor) -> Tensor:
        """x [rows, length, dim]. Only as many last positions are computed as `mask` has rows."""
        x = self.attention_norm(x)
        pairs = torch.view_as_complex(self.query_key(x).float().unflatten(2, (-1, 2)))
        turned = torch.view_as_real(pairs * turns).flatten(2).to(x.dtype)
        query, key = turned.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        value = self.value(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        # At these lengths two plain products beat the fused attention kernels on a CPU.
        weights = (query[:, :, -mask.shape[2] :] @ key.mT + mask).softmax(3)
        return self.mix((weights @ value).transpose(1, 2).flatten(2))

    def think(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.mlp_norm(x))))


class Encoder(nn.Module):
    turns: Tensor
    causal: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        length, width = chosen(settings.history), settings.dim // settings.heads
        self.blocks = nn.ModuleList(Block(settings.dim, settings.heads) for _ in range(settings.layers))
        self.input_norm, self.norm = nn.LayerNorm(settings.dim), nn.LayerNorm(settings.dim)
        self.dropout = KeyedDropout(chosen(settings.dropout), settings.dim)
        angles = torch.arange(length)[:, None] * 1000.0 ** -(torch.arange(0, width, 2) / width)
        # Queries and keys both pass through `turns`, so it carries attention's 1/√width too.
        turns = torch.polar(torch.tensor(width**-0.25), angles).repeat(1, 2 * settings.heads)
        self.register_buffer("turns", torch.view_as_real(turns).clone(), persistent=False)
        self.register_buffer("causal", torch.ones(length, length, dtype=torch.bool).tril(), persistent=False)

    def forward(
        self, x: Tensor, user: np.ndarray, keys: np.ndarray | None = None, last: bool = False
    ) -> Tensor:
        """Embeddings [rows, length, dim] → user vectors at every position, or only at the `last`.

        A position attends to the earlier ones with its value of `user`. Dropout acts when given `keys`.
        """
        kind, length = x.device.type, x.shape[1]
        if torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        same = upload(user, x.device)
        visible = (same[:, :, None] == same[:, None, :]) & self.causal[:length, :length]
        mask = x.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)[:, None]
        turns = torch.view_as_complex(self.turns[:length])
        x = self.dropout(self.input_norm(x), keys, 0)
        for number, block in enumerate(self.blocks, 1):
            assert isinstance(block, Block)
            wanted = 1 if last and number == len(self.blocks) else length
            x = x[:, -wanted:] + self.dropout(
                block.attend(x, turns, mask[:, :, -wanted:]), keys, 2 * number - 1
            )
            x = x + self.dropout(block.think(x), keys, 2 * number)
        return self.norm(x)
