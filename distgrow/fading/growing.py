"""Preference growing: one step of the reverse chain (Equation 19).

`ratios` [..., n] holds exp s over a cluster's rows, and `faded` [..., 1] is the column of x_t. Where a
cluster is split into parts, `faded` is −1 in the parts that lack x_t.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def pin(ratios: Tensor, faded: Tensor) -> Tensor:
    """Set the ratio of x_t to itself to 1, in place."""
    column = faded.clamp_min(0)
    return ratios.scatter_(-1, column, torch.where(faded >= 0, 1.0, ratios.gather(-1, column)))


def grow(
    ratios: Tensor,
    mu: Tensor,
    faded: Tensor,
    keep: float | Tensor,
    add_parts: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """p(x_s | x_t) over a cluster, up to a factor. It overwrites `ratios`, which must have been pinned.

    `mu` broadcasts to `ratios`, `keep` is α_t/α_s, and `add_parts` sums a value over a split cluster.
    """
    is_elsewhere = faded < 0
    column = faded.clamp_min(0)
    mu_faded = mu.expand_as(ratios).gather(-1, column).masked_fill(is_elsewhere, 0)
    total, mu_faded = add_parts(torch.stack([ratios.sum(-1, keepdim=True), mu_faded]))
    # P⁻¹·ratios (Equation 9), times `keep`. Inexact ratios can make it negative.
    earlier = ratios.addcmul_(mu, (keep - 1) * total).clamp_min_(0)
    staying = keep * earlier.gather(-1, column).masked_fill(is_elsewhere, 0)
    return earlier.mul_((1 - keep) * mu_faded).scatter_add_(-1, column, staying)
