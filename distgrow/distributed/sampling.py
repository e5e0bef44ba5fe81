"""Sampling from a distribution whose weights are split among workers. Both functions are collectives."""

import torch
from torch import Tensor

from distgrow.distributed.communicator import Communicator

_CHUNK_COLUMNS = 1024


def locate_draw(comm: Communicator, mass: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the workers' masses end to end, and take the point at the fraction `uniform` of their sum.

    Returns whether the point lies in this worker's mass, and how far into it. All have `mass`'s shape.
    """
    masses = comm.all_gather(mass.double())
    bounds = torch.cat([torch.zeros_like(masses[:1]), masses.cumsum(0)])
    point = uniform * bounds[-1]
    low = bounds[comm.rank]
    high = bounds[comm.rank + 1]
    return (low <= point) & (point < high), point - low


def draw_column(comm: Communicator, weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw a column in proportion to `weights` [..., columns], of which each worker holds some columns.

    `uniform` and the result are [..., 1]. All but the worker that holds the drawn column get −1.
    """
    width = weights.shape[-1]
    if width <= _CHUNK_COLUMNS:
        running = weights.cumsum(-1)
        is_mine, point = locate_draw(comm, running[..., -1:], uniform)
        return torch.where(is_mine, _first_above(running, point), -1)

    # A running sum this long is slow and inexact, so a chunk is drawn first, and then a column in it.
    running = _chunk_sums(weights).double().cumsum(-1)
    is_mine, point = locate_draw(comm, running[..., -1:], uniform)
    chunk = _first_above(running, point)
    mass_before = torch.where(chunk > 0, running.gather(-1, (chunk - 1).clamp_min(0)), 0)
    first_column = chunk * _CHUNK_COLUMNS
    columns = first_column + torch.arange(_CHUNK_COLUMNS, device=weights.device)
    in_chunk = weights.gather(-1, columns.clamp_max(width - 1)).masked_fill_(columns >= width, 0)
    column = first_column + _first_above(in_chunk.cumsum(-1), point - mass_before)
    return torch.where(is_mine, column.clamp_max(width - 1), -1)


def _chunk_sums(weights: Tensor) -> Tensor:
    """[..., columns] → [..., chunks]. The last chunk is short, and may be empty."""
    whole = weights.shape[-1] // _CHUNK_COLUMNS * _CHUNK_COLUMNS
    full_chunks = weights[..., :whole].unflatten(-1, (-1, _CHUNK_COLUMNS)).sum(-1)
    last_chunk = weights[..., whole:].sum(-1, keepdim=True)
    return torch.cat([full_chunks, last_chunk], -1)


def _first_above(running: Tensor, point: Tensor) -> Tensor:
    """The first column whose running sum exceeds `point`."""
    total = running[..., -1:]
    # Rounding must not carry a point past the last column that has weight.
    just_below_total = torch.nextafter(total, torch.zeros_like(total))
    point = torch.minimum(point.to(total.dtype), just_below_total)
    return torch.searchsorted(running, point, right=True).clamp_max(running.shape[-1] - 1)
