"""Which time a target trains at, and whether it has faded by then (Algorithm 1).

Nearly all that score entropy teaches comes from replaced targets, at times when α falls fast. So with
`fading.draws=importance` those are drawn more often than the process has them, with weights that leave the
expected loss as it is.
"""

import numpy as np
import torch

from distgrow.config import FadingSettings
from distgrow.data.arrays import containing
from distgrow.fading.schedule import retention

_BINS = 1000  # of time; the density is constant within each
_REPLACED_SHARE = 0.7  # of the importance draws
_FIRST_TIME = 0.7  # the earliest time at a curriculum's first step


def draw_fading(
    for_time: np.ndarray, for_choice: np.ndarray, step: int, settings: FadingSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From two uniform numbers for each target: t, whether the target is kept, and the draw's weight."""
    density = _time_density(step, settings)
    edges = np.append(0, np.cumsum(density))
    point = for_time * edges[-1]
    time_bin = np.minimum(containing(edges, point), _BINS - 1)
    within_bin = (point - edges[time_bin]) / density[time_bin]
    t = ((time_bin + within_bin) / _BINS).astype(np.float32)
    alpha = retention(torch.from_numpy(t), settings)[0].numpy()
    if settings.draws == "plain":
        return t, for_choice < alpha, np.ones_like(t)

    time_weight = (density.mean() / density[time_bin]).astype(np.float32)
    if settings.kind == "pointwise":  # a kept target has no loss there
        return t, np.zeros(len(t), bool), (1 - alpha) * time_weight
    is_kept = for_choice > _REPLACED_SHARE
    choice_weight = np.where(is_kept, alpha / (1 - _REPLACED_SHARE), (1 - alpha) / _REPLACED_SHARE)
    return t, is_kept, choice_weight * time_weight


def _time_density(step: int, settings: FadingSettings) -> np.ndarray:
    """[bins] how often each bin of time is drawn, up to a factor."""
    times = (np.arange(_BINS) + 0.5) / _BINS
    density = np.ones(_BINS)
    if settings.draws == "importance":
        alpha, beta = retention(torch.from_numpy(times), settings)
        importance = (alpha * beta).sqrt().numpy()  # α·β is how fast α falls
        density = 0.1 + 0.9 * importance / importance.mean()
    if step < settings.curriculum:
        earliest = _FIRST_TIME * (1 - step / settings.curriculum)
        density[times <= earliest] = 0
    return density
