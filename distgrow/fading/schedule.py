"""How fast preference fades: α(t) = exp(−∫β), the chance that the target is still in place (Equation 14)."""

import math

import torch
from torch import Tensor

from distgrow.config import FadingSettings


def retention(t: Tensor, settings: FadingSettings) -> tuple[Tensor, Tensor]:
    """α(t) and β(t) for times in [0, 1]."""
    low = settings.sigma_min
    high = settings.sigma_max
    if settings.schedule == "geometric":
        sigma = low * (high / low) ** t
        return torch.exp(-sigma), sigma * math.log(high / low)
    alpha = 1 - (1 - low) * t
    return alpha, (1 - low) / alpha
