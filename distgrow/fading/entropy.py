"""Score entropy (Equations 3 and 4) in closed form: three sums over the target's cluster carry all of it."""

import torch
from torch import Tensor


def xlogx(x: Tensor) -> Tensor:
    """x·log x, with the value 0 and a finite gradient at 0."""
    return x * x.clamp_min(1e-30).log()


def score_entropy(
    *,
    alpha: Tensor,
    kept: Tensor,
    mu_target: Tensor,
    mu_faded: Tensor,
    target_ratio: Tensor,
    total: Tensor,
    mean_ratio: Tensor,
    mu_log_mu: Tensor,
) -> Tensor:
    """The loss of each (x₀, x_t), per unit of β(t). All arguments are [targets].

    With s the log ratios over the cluster and s[x_t] = 0: `kept` is [x_t = x₀], `target_ratio` s[x₀],
    `total` Σ exp s, `mean_ratio` Σ μ·s and `mu_log_mu` Σ μ·log μ.
    """
    faded = 1 - alpha
    p_faded = alpha * kept + faded * mu_faded  # p(x_t | x₀), Equation 5
    p_target = alpha + faded * mu_target
    p_log_p = faded * (mu_log_mu - xlogx(mu_target)) + (1 - mu_target) * xlogx(faded) + xlogx(p_target)
    cross = faded * mean_ratio + alpha * target_ratio
    loss = mu_faded * (total + (p_log_p - torch.log(p_faded) - 1 - cross) / p_faded)
    # x_t was drawn from p_faded. A factor of one carries that draw's gradient to a learned μ.
    return loss * (p_faded / p_faded.detach())
