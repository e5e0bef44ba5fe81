"""The gate: by what factor a shortlisted item's probability changes, given the evidence on it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def logs_of(evidence: list[np.ndarray], spare_columns: int = 0) -> np.ndarray:
    """log(1 + x) of groups of columns, side by side. Each is [users, places, n], or [users, 1, n]."""
    columns = sum(group.shape[2] for group in evidence)
    logs = np.zeros((*evidence[0].shape[:2], columns + spare_columns), np.float32)
    start = 0
    for group in evidence:
        logs[..., start : start + group.shape[2]] = group
        start += group.shape[2]
    return torch.from_numpy(logs).add_(1).log_().numpy()


class Gate(nn.Module):
    """A perceptron with one hidden layer, beside a linear path. A new one gives every item a factor of one.

    The last row of `weight` and of `bias` is the linear path, so that one product serves both.
    """

    def __init__(self, inputs: int, units: int, seed: int = 0) -> None:
        super().__init__()
        noise = torch.randn(units + 1, inputs, generator=torch.Generator().manual_seed(seed))
        noise[-1] = 0
        self.weight = nn.Parameter(noise * 0.5 / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(units + 1))
        self.out = nn.Parameter(torch.zeros(units))

    def forward(self, inputs: Tensor) -> Tensor:
        """Inputs [..., inputs] → the log of each factor [...]."""
        hidden = F.linear(inputs.flatten(0, -2), self.weight, self.bias)
        linear_path = hidden[:, -1]
        hidden_path = F.silu(hidden) @ F.pad(self.out, (0, 1))
        return (hidden_path + linear_path).view(inputs.shape[:-1])

    @torch.no_grad()
    def take_raw_inputs(self, centre: Tensor, spread: Tensor) -> None:
        """Change it to give on raw inputs what it gave on `(inputs - centre) / spread`."""
        self.weight.div_(spread)
        self.bias.sub_(self.weight @ centre)

    @staticmethod
    @torch.no_grad()
    def mean_of(gates: list["Gate"]) -> "Gate":
        """One gate whose log factors are the mean of several gates'."""
        mean = Gate(gates[0].weight.shape[1], sum(len(gate.out) for gate in gates))
        mean.weight.copy_(_merge_layers([gate.weight for gate in gates]))
        mean.bias.copy_(_merge_layers([gate.bias for gate in gates]))
        mean.out.copy_(torch.cat([gate.out for gate in gates]) / len(gates))
        return mean


def _merge_layers(parameters: list[Tensor]) -> Tensor:
    """The rows of every gate's hidden units, and then the mean of their linear paths."""
    stacked = torch.stack(parameters)
    hidden_units = stacked[:, :-1].flatten(0, 1)
    linear_path = stacked[:, -1:].mean(0)
    return torch.cat([hidden_units, linear_path])


def rescored_logits(scores: Tensor, log_factors: Tensor) -> Tensor:
    """[users, places + 1]. The last of the `scores` is of all other items together, and has no factor."""
    return scores + F.pad(log_factors, (0, 1))
