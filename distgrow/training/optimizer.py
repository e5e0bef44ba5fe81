"""The dense part's optimizer: AdamW on one flat vector.

It is no `torch.optim.Optimizer`, since building one imports torch's compiler, which takes longer than a
small run trains.
"""

from typing import Any

import torch
from torch import nn

BETAS = (0.9, 0.98)
WEIGHT_DECAY = 0.01


class DenseOptimizer:
    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.parameters())
        self.lr: Any = 0.0  # a tensor, in a step that is replayed
        self._sizes = [parameter.numel() for parameter in self.parameters]
        moments = {name: self.parameters[0].new_zeros(sum(self._sizes)) for name in ("mean", "variance")}
        self.state = {"steps": self.parameters[0].new_zeros((), dtype=torch.int64), **moments}

    @torch.no_grad()
    def step(self) -> None:
        steps = self.state["steps"].add_(1)
        gradient = torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.parameters]
        )
        mean = self.state["mean"].lerp_(gradient, 1 - BETAS[0])
        variance = self.state["variance"].lerp_(gradient.square_(), 1 - BETAS[1])
        update = mean / (variance / (1 - BETAS[1] ** steps)).sqrt_().add_(1e-8) / (1 - BETAS[0] ** steps)
        update.add_(torch.cat([p.flatten() for p in self.parameters]), alpha=WEIGHT_DECAY).mul_(self.lr)
        parts = zip(update.split(self._sizes), self.parameters, strict=True)
        torch._foreach_sub_(list(self.parameters), [part.view_as(p) for part, p in parts])

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
