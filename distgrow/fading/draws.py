"""Which time a target trains at, and whether it has faded by then (Algorithm 1).

Nearly all that score entropy teaches comes from replaced targets, at times when α falls fast. Those are drawn
more often than the process has them, with weights that leave the expected loss as it is.
"""

import numpy as np
import torch

from distgrow.config import FadingSettings
from distgrow.data.arrays import containing
from distgrow.fading.schedule import retention

_BINS = 1000
_REPLACED = 0.7  # share of the importance draws
_FIRST_TIME = 0.7  # of a curriculum's first step


def draw_fading(
    for_time: np.ndarray, for_choice: np.ndarray, step: int, settings: FadingSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From two uniform numbers for each target: t, whether the target is kept, and the draw's weight."""
    times, density = (np.arange(_BINS) + 0.5) / _BINS, np.ones(_BINS)
    if settings.draws == "importance":
        falling = torch.mul(*retention(torch.from_numpy(times), settings)).sqrt().numpy()
        density = 0.1 + 0.9 * falling / falling.mean()
    if step < settings.curriculum:
        density *= times > _FIRST_TIME * (1 - step / settings.curriculum)
    edges = np.append(0, np.cumsum(density))
    point = for_time * edges[-1]
    place = np.minimum(containing(edges, point), _BINS - 1)
    t = ((place + (point - edges[place]) / density[place]) / _BINS).astype(np.float32)
    alpha = retention(torch.from_numpy(t), settings)[0].numpy()
    if settings.draws == "plain":
        return t, for_choice < alpha, np.ones_like(t)
    rarity = (density.mean() / density[place]).astype(np.float32)
    if settings.kind == "pointwise":  # a kept target has no loss there
        return t, np.zeros(len(t), bool), (1 - alpha) * rarity
    kept = for_choice > _REPLACED
    return t, kept, np.where(kept, alpha / (1 - _REPLACED), (1 - alpha) / _REPLACED) * rarity
