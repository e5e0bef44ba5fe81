"""The fading matrix, as one weight for each row: E[y, x] = μ(y) where x and y share a cluster.

Point-wise, pair-wise, hybrid and adaptive fading differ only in μ, and rank 1 is the case of one cluster.
⊥ is the paper's general hard negative: one row in each cluster that is no item.
"""

import torch
from torch import Tensor

from distgrow.config import FadingSettings


def uses_offset(settings: FadingSettings) -> bool:
    """Whether `negative_offset` is added to the log ratios against ⊥."""
    return settings.offset and settings.has_negative


def negative_offset(alpha: Tensor, cluster_items: Tensor, settings: FadingSettings) -> Tensor:
    """log p_t(item) − log p_t(⊥), were all of a cluster's items equally preferred."""
    faded_to_negative = (1 - alpha) * (1 - settings.mass_on_items)
    return ((1 - faded_to_negative).clamp_min(1e-12) / (cluster_items * faded_to_negative)).log()


def fading_weights(is_item: Tensor, cluster_items: Tensor, settings: FadingSettings) -> Tensor:
    """μ of rows, given how many items each row's cluster has. Adaptive fading starts from here."""
    share = settings.mass_on_items
    return torch.where(is_item, share / cluster_items, 1 - share)
