"""Beam search from the previous stage's order, over all lists and beams at once.

A step swaps a position with another, or with a waiting candidate. For the token-level process those are the
smallest changes that leave no duplicate, so none is ever made.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from distgrow.config import RerankSettings
from distgrow.data import noise
from distgrow.rerank.encoder import Encoded

_SPARE = 3  # times the beam are looked at, since some have been met before

Scorer = Callable[[Encoded, Tensor], Tensor]


def beam_search(
    lists: Encoded, reach: Tensor, gains: Scorer, utility: Scorer, settings: RerankSettings
) -> Tensor:
    """[lists, candidates] for each list, the arrangement of highest `utility` among those that were kept.

    `gains` is the change in log likelihood that each swap of each beam makes.
    A list leaves the search once a step brings it no likelier beam.
    """
    beams, allowed = lists.layout.start, lists.layout.allowed(reach)
    best, record = beams[:, 0].clone(), utility(lists, beams)[:, 0]
    likelihood, peak = torch.zeros_like(record)[:, None], torch.zeros_like(record)
    active, met = torch.arange(len(best), device=best.device), _keys(lists, beams)
    for _ in range(settings.steps if allowed.any() else 0):
        expected = (likelihood[..., None] + gains(lists, beams)).masked_fill(
            ~allowed[active, None], -math.inf
        )
        beams, likelihood = _likeliest(lists, beams, expected, met, settings.beam)
        met = torch.cat([met, _keys(lists, beams)], 1)
        worth = utility(lists, beams).masked_fill(likelihood.isinf(), -math.inf)
        top, which = worth.max(1)
        better = top > record[active]
        best[active[better]], record[active[better]] = beams[better, which[better]], top[better]
        rising = likelihood.amax(1) > peak
        if not rising.any():
            break
        lists, beams, likelihood = lists[rising], beams[rising], likelihood[rising]
        active, met, peak = active[rising], met[rising], likelihood.amax(1)
    return best


def _likeliest(
    lists: Encoded, beams: Tensor, expected: Tensor, met: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The best new arrangements one swap from the beams, and their likelihoods: −∞ where too few exist."""
    swaps = expected.shape[2]
    values, which = expected.flatten(1).topk(min(_SPARE * count, expected[0].numel()))
    children = lists.layout.swapped(beams.take_along_dim(which[..., None] // swaps, 1), which % swaps)
    keys = _keys(lists, children)
    repeated = (keys[..., None] == keys[:, None]).tril(-1).any(2) | (keys[..., None] == met[:, None]).any(2)
    values, which = values.masked_fill(repeated, -math.inf).topk(min(count, values.shape[1]))
    return children.take_along_dim(which[..., None], 1), values


def _keys(lists: Encoded, beams: Tensor) -> Tensor:
    """[lists, beams] a hash of what is shown."""
    layout = lists.layout
    factors = torch.from_numpy(noise.mix(layout.positions.cpu().numpy(), 0).view("int64")).to(beams.device)
    return (layout.visible(beams) * (factors * layout.is_shown)[:, None]).sum(2)
