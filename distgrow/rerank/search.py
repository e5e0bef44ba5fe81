"""Beam search from the previous stage's order, over all lists and beams at once.

A step swaps a position with another, or with a candidate that is not shown. For the token-level process those
are the smallest changes that leave no duplicate, so none is ever made.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from distgrow.config import RerankSettings
from distgrow.data import noise
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layout import Layout

_OVERSAMPLING = 3  # times the beam's width are looked at, since some arrangements have been met before

Scorer = Callable[[Encoded, Tensor], Tensor]  # of lists, and arrangements [lists, beams, candidates]


def beam_search(
    lists: Encoded, reach: Tensor, gains: Scorer, utility: Scorer, settings: RerankSettings
) -> Tensor:
    """[lists, candidates] for each list, the arrangement of highest `utility` among those that were beams.

    `gains` gives [lists, beams, swaps]: the change in log likelihood that each swap makes. The likeliest
    arrangements are the next beams. A list leaves the search once a step brings it no likelier beam.
    """
    allowed = lists.layout.allowed(reach)
    beams = lists.layout.start
    best = beams[:, 0].clone()
    if not allowed.any():
        return best
    best_utility = utility(lists, beams)[:, 0]

    # These, like `lists` and `beams`, cover only the lists that are still in the search.
    active = torch.arange(len(best), device=best.device)
    likelihood = torch.zeros_like(best_utility)[:, None]  # [lists, beams] as a log, over the start's
    visited = _hashes(lists.layout, beams)

    for _ in range(settings.steps):
        peak_before = likelihood.amax(1)
        after_swap = likelihood[..., None] + gains(lists, beams)
        after_swap = after_swap.masked_fill(~allowed[active, None], -math.inf)
        beams, likelihood = _next_beams(lists.layout, beams, after_swap, visited, settings.beam)
        visited = torch.cat([visited, _hashes(lists.layout, beams)], 1)

        beam_utility = utility(lists, beams).masked_fill(likelihood.isinf(), -math.inf)
        top_utility, top_beam = beam_utility.max(1)
        improved = top_utility > best_utility[active]
        best[active[improved]] = beams[improved, top_beam[improved]]
        best_utility[active[improved]] = top_utility[improved]

        rising = likelihood.amax(1) > peak_before
        if not rising.any():
            break
        active = active[rising]
        lists = lists[rising]
        beams = beams[rising]
        likelihood = likelihood[rising]
        visited = visited[rising]
    return best


def _next_beams(
    layout: Layout, beams: Tensor, after_swap: Tensor, visited: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """The likeliest new arrangements one swap from the beams, and their likelihoods: −∞ where too few exist.

    `after_swap` is [lists, beams, swaps], and `visited` [lists, n] has the hashes of earlier beams.
    """
    swaps = after_swap.shape[2]
    after_swap = after_swap.flatten(1)
    likelihood, chosen = after_swap.topk(min(_OVERSAMPLING * width, after_swap.shape[1]))
    parents = beams.take_along_dim(chosen[..., None] // swaps, 1)
    children = layout.swapped(parents, chosen % swaps)

    hashes = _hashes(layout, children)
    is_duplicate = (hashes[..., None] == hashes[:, None]).tril(-1).any(2)
    was_visited = (hashes[..., None] == visited[:, None]).any(2)
    likelihood = likelihood.masked_fill(is_duplicate | was_visited, -math.inf)
    likelihood, kept = likelihood.topk(min(width, likelihood.shape[1]))
    return children.take_along_dim(kept[..., None], 1), likelihood


def _hashes(layout: Layout, beams: Tensor) -> Tensor:
    """[lists, beams] a hash of what each arrangement shows."""
    random_numbers = noise.mix(layout.positions.cpu().numpy(), 0).view("int64")
    factors = torch.from_numpy(random_numbers).to(beams.device) * layout.is_shown
    return (layout.visible(beams) * factors[:, None]).sum(2)
