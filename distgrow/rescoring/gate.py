"""The gate: by what factor a shortlisted item's probability changes, given the evidence on it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.rescoring.shortlist import FROM_NETWORK

_NETWORK_COLUMNS = 3
_LOWEST_SCORE = -30.0


def gate_inputs(evidence: list[np.ndarray], scores: np.ndarray) -> Tensor:
    """[users, places, inputs]: the logs of the evidence, and three of the network's `scores` [users, places].

    Those are of the item, of the user's likeliest item, and of the last that the network put on the shortlist.
    """
    columns = sum(group.shape[-1] for group in evidence)
    inputs = np.empty((*scores.shape, columns + _NETWORK_COLUMNS), np.float32)
    np.concatenate(evidence, axis=-1, out=inputs[..., :columns])
    inputs[..., columns:] = 0
    np.log1p(inputs, out=inputs)
    bounded_scores = np.maximum(scores, _LOWEST_SCORE)
    inputs[..., columns] = bounded_scores
    inputs[..., columns + 1] = bounded_scores[:, 0, None]
    inputs[..., columns + 2] = bounded_scores[:, FROM_NETWORK - 1, None]
    return torch.from_numpy(inputs)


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

    def for_raw_inputs(self, centre: Tensor, spread: Tensor) -> dict[str, Tensor]:
        """The parameters that give on raw inputs what its own give on `(inputs - centre) / spread`."""
        weight = self.weight / spread
        return {"weight": weight, "bias": self.bias - weight @ centre, "out": self.out}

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
    """[users, places + 1] the logit of each shortlisted item, and then one for all other items together."""
    shortlisted_mass = scores.exp().sum(1, keepdim=True)
    rest = (1 - shortlisted_mass).clamp_min(1e-6).log()
    return torch.cat([scores + log_factors, rest], 1)
