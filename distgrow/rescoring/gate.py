"""The gate: by what factor a shortlisted item's probability changes, given the counts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.rescoring.shortlist import EVIDENCE, FROM_NETWORK

FOLDS, HIDDEN = 2, 16
INPUTS = EVIDENCE + 3
_LOWEST = -30.0  # of a log probability, as an input


def inputs_of(evidence: np.ndarray, scores: np.ndarray) -> Tensor:
    """[users, places, INPUTS], from the evidence and the network's log probabilities."""
    inputs = np.empty((*scores.shape, INPUTS), np.float32)
    inputs[..., :EVIDENCE], inputs[..., EVIDENCE] = (
        np.log1p(evidence, out=evidence),
        np.maximum(scores, _LOWEST),
    )
    inputs[..., EVIDENCE + 1 :] = inputs[:, None, : FROM_NETWORK : FROM_NETWORK - 1, EVIDENCE]
    return torch.from_numpy(inputs)


class Gate(nn.Module):
    """One hidden layer, beside a linear path. It starts at a factor of one, which is the network alone."""

    def __init__(self, hidden: int = FOLDS * HIDDEN, seed: int = 0) -> None:
        super().__init__()
        noise = torch.randn(hidden + 1, INPUTS, generator=torch.Generator().manual_seed(seed))
        noise[-1] = 0
        self.weight = nn.Parameter(noise * 0.5 / INPUTS**0.5)  # the last row is the linear path
        self.bias, self.out = nn.Parameter(torch.zeros(hidden + 1)), nn.Parameter(torch.zeros(hidden))

    def forward(self, inputs: Tensor) -> Tensor:
        """The log of the factor."""
        hidden = F.linear(inputs.flatten(0, -2), self.weight, self.bias)
        linear = hidden[:, -1]
        return (F.silu(hidden) @ F.pad(self.out, (0, 1)) + linear).view(inputs.shape[:-1])

    @staticmethod
    @torch.no_grad()
    def mean_of(gates: list["Gate"], centre: Tensor, spread: Tensor) -> "Gate":
        """One gate on raw inputs, from several on standardised ones."""
        mean = Gate(sum(len(gate.out) for gate in gates))
        for name in ("weight", "bias"):
            parts = torch.stack([getattr(gate, name) for gate in gates])
            getattr(mean, name).copy_(torch.cat([parts[:, :-1].flatten(0, 1), parts[:, -1:].mean(0)]))
        mean.out.copy_(torch.cat([gate.out for gate in gates]) / len(gates))
        mean.bias.sub_(mean.weight.div_(spread) @ centre)
        return mean


def with_rest(scores: Tensor, factors: Tensor) -> Tensor:
    """Log weights [users, places + 1]: the shortlist after the gate, then all other items together."""
    rest = (1 - scores.exp().sum(1, keepdim=True)).clamp_min(1e-6).log()
    return torch.cat([scores + factors, rest], 1)
