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

    With s the log ratios over the cluster, and s[x_t] = 0:

        kept          whether x_t = x₀
        mu_target     μ(x₀)
        mu_faded      μ(x_t)
        target_ratio  s[x₀]
        total         Σ exp s
        mean_ratio    Σ μ·s
        mu_log_mu     Σ μ·log μ
    """
    replaced = 1 - alpha  # the chance that x₀ has been replaced by a draw from μ
    p_faded = torch.where(kept, alpha, 0) + replaced * mu_faded  # p(x_t | x₀), Equation 5
    p_target = alpha + replaced * mu_target
    # Σ p·log p and Σ p·s over the cluster, where p = p(· | x₀).
    p_log_p = replaced * (mu_log_mu - xlogx(mu_target)) + (1 - mu_target) * xlogx(replaced) + xlogx(p_target)
    p_times_ratio = replaced * mean_ratio + alpha * target_ratio
    loss = mu_faded * (total + (p_log_p - torch.log(p_faded) - 1 - p_times_ratio) / p_faded)
    # x_t was drawn from p_faded. A factor of one carries that draw's gradient to a learned μ.
    return loss * (p_faded / p_faded.detach())
