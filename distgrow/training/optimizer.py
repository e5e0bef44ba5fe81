"""The dense part's optimizer: Muon for the encoder's matrices, AdamW for the rest.

It is no `torch.optim.Optimizer`, since building one imports torch's compiler, which takes longer than a
small run trains.
"""

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.98)
MUON = 1.0


class DenseOptimizer:
    def __init__(self, module: nn.Module, dim: int, weight_decay: float, precision: torch.dtype) -> None:
        named = dict(module.named_parameters())
        self.parameters = list(named.values())
        self.lr, self._decay, self._dim, self._precision = 0.0, weight_decay, dim, precision
        self._matrices = [p for n, p in named.items() if n.startswith("encoder.") and p.ndim == 2 and MUON]
        self._others = [p for p in self.parameters if all(p is not matrix for matrix in self._matrices)]
        device = self.parameters[0].device
        self.state = {
            "steps": torch.zeros((), dtype=torch.int64),
            "momentum": torch.zeros(
                sum(p.numel() for p in self._matrices) // dim**2, dim, dim, device=device
            ),
            "mean": torch.zeros(sum(p.numel() for p in self._others), device=device),
            "variance": torch.zeros(sum(p.numel() for p in self._others), device=device),
        }

    @torch.no_grad()
    def step(self) -> None:
        steps = int(self.state["steps"].add_(1))
        gradient = torch.cat([_gradient(p).flatten() for p in self._others])
        mean = self.state["mean"].lerp_(gradient, 1 - BETAS[0])
        variance = self.state["variance"].lerp_(gradient.square_(), 1 - BETAS[1])
        update = mean / (variance / (1 - BETAS[1] ** steps)).sqrt_().add_(1e-8) / (1 - BETAS[0] ** steps)
        for parameter, part in zip(
            self._others, update.split([p.numel() for p in self._others]), strict=True
        ):
            parameter.sub_(part.view_as(parameter), alpha=self.lr)
        if not self._matrices:
            return
        # Each matrix is a stack of squares, so that one batched iteration serves them all.
        tall = [(p, _gradient(p)) if len(p) >= p.shape[1] else (p.T, _gradient(p).T) for p in self._matrices]
        gradient = torch.cat([g for _, g in tall]).view(-1, self._dim, self._dim)
        update = _orthogonal(
            gradient.lerp_(self.state["momentum"].lerp_(gradient, 0.1), 0.9), self._precision
        )
        for (matrix, _), part in zip(
            tall, update.flatten(0, 1).split([len(p) for p, _ in tall]), strict=True
        ):
            matrix.mul_(1 - self.lr * self._decay).sub_(part, alpha=self.lr * MUON * 0.2 * self._dim**0.5)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _orthogonal(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Newton–Schulz steps, with Muon's coefficients, which push every singular value towards one."""
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).add_(1e-12)).to(precision)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()
