"""Preference growing: one step of the reverse chain (Equation 19)."""

from collections.abc import Callable

import torch
from torch import Tensor


def pin(ratios: Tensor, here: Tensor) -> Tensor:
    """Set the ratio of x_t to itself to 1, in place. Arguments are as for `grow`."""
    place = here.clamp_min(0)
    return ratios.scatter_(-1, place, torch.where(here >= 0, 1.0, ratios.gather(-1, place)))


def grow(
    ratios: Tensor,
    mu: Tensor,
    here: Tensor,
    keep: float | Tensor,
    across: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """p(x_s | x_t) over a cluster, up to a constant, written over `ratios`.

    `ratios` [..., n] holds exp s after `pin`, `mu` broadcasts to it, `here` [..., 1] is the place of x_t, and
    `keep` is α_t/α_s. Where the cluster is split over workers, `here` is −1 on those that lack x_t, and
    `across` adds up a value over all of them.
    """
    present, place = here >= 0, here.clamp_min(0)
    mu_here = mu.expand_as(ratios).gather(-1, place) * present
    total, mu_here = across(torch.stack([ratios.sum(-1, keepdim=True), mu_here]))
    # P⁻¹·ratios (Equation 9), times `keep`. Inexact ratios can make it negative.
    earlier = ratios.addcmul_(mu, (keep - 1) * total).clamp_min_(0)
    staying = keep * earlier.gather(-1, place) * present
    return earlier.mul_((1 - keep) * mu_here).scatter_add_(-1, place, staying)
