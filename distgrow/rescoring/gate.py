"""The gate: by what factor a shortlisted item's probability changes, given the evidence of the counts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.rescoring.shortlist import EVIDENCE, FROM_NETWORK

FOLDS = 2  # a run's gate is the mean of one gate for each fold of the validation events
UNITS_PER_FOLD = 16

# The gate's inputs are the evidence, and then three of the network's log probabilities.
_OWN_SCORE = EVIDENCE  # of the item itself
_BEST_SCORE = EVIDENCE + 1  # of the user's likeliest item
_LAST_SCORE = EVIDENCE + 2  # of the last item that the network put on the shortlist
INPUTS = EVIDENCE + 3
_LOWEST_SCORE = -30.0


def gate_inputs(evidence: np.ndarray, scores: np.ndarray) -> Tensor:
    """[users, places, INPUTS], from the network's `scores` [users, places]. It overwrites `evidence`."""
    bounded_scores = np.maximum(scores, _LOWEST_SCORE)
    inputs = np.empty((*scores.shape, INPUTS), np.float32)
    inputs[..., :EVIDENCE] = np.log1p(evidence, out=evidence)
    inputs[..., _OWN_SCORE] = bounded_scores
    inputs[..., _BEST_SCORE] = bounded_scores[:, 0, None]
    inputs[..., _LAST_SCORE] = bounded_scores[:, FROM_NETWORK - 1, None]
    return torch.from_numpy(inputs)


class Gate(nn.Module):
    """A perceptron with one hidden layer, beside a linear path. A new one gives every item a factor of one.

    The last row of `weight` and of `bias` is the linear path, so that one product serves both.
    """

    def __init__(self, units: int = FOLDS * UNITS_PER_FOLD, seed: int = 0) -> None:
        super().__init__()
        noise = torch.randn(units + 1, INPUTS, generator=torch.Generator().manual_seed(seed))
        noise[-1] = 0
        self.weight = nn.Parameter(noise * 0.5 / INPUTS**0.5)
        self.bias = nn.Parameter(torch.zeros(units + 1))
        self.out = nn.Parameter(torch.zeros(units))

    def forward(self, inputs: Tensor) -> Tensor:
        """Inputs [..., INPUTS] → the log of each factor [...]."""
        hidden = F.linear(inputs.flatten(0, -2), self.weight, self.bias)
        linear_path = hidden[:, -1]
        hidden_path = F.silu(hidden) @ F.pad(self.out, (0, 1))
        return (hidden_path + linear_path).view(inputs.shape[:-1])

    @staticmethod
    @torch.no_grad()
    def mean_of(gates: list["Gate"], centre: Tensor, spread: Tensor) -> "Gate":
        """One gate on raw inputs, that is the mean of several gates on `(inputs - centre) / spread`."""
        mean = Gate(sum(len(gate.out) for gate in gates))
        mean.weight.copy_(_merge_layers([gate.weight for gate in gates]))
        mean.bias.copy_(_merge_layers([gate.bias for gate in gates]))
        mean.out.copy_(torch.cat([gate.out for gate in gates]) / len(gates))
        mean.weight.div_(spread)
        mean.bias.sub_(mean.weight @ centre)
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
