"""The workers of a run, and the collectives between them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distgrow.catalog.mail import Mail
from distgrow.data.arrays import stable_order

CPU = torch.device("cpu")
_STRETCH = 1024
Index = Any  # a NumPy array, or in a step that is planned on the device a tensor there


def pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).pin_memory()


def upload(array: Index, device: torch.device) -> Tensor:
    """An array on a device. The copy to a GPU is from pinned memory, so the host does not wait for it."""
    if isinstance(array, Tensor):
        return array.contiguous()
    if device.type == "cuda":
        return pinned(array).to(device, non_blocking=True)
    return torch.from_numpy(np.ascontiguousarray(array))


@dataclass(frozen=True)
class Team:
    """Every worker must call the same collectives in the same order. A team of one calls none."""

    device: torch.device = CPU
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, for ids and counts, which never visit a GPU
    mail: Mail | None = None  # stands in for gloo among CPU workers of one machine

    @staticmethod
    def joined(device: torch.device, local: Path | None) -> Team:
        """The default process group's team. `local` is a private folder, if all are on one machine."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if device.type == "cuda":
            return Team(device, rank, size, host_group=dist.new_group(backend="gloo"))
        return Team(device, rank, size, mail=Mail(local, rank, size) if local else None)

    def _group(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self.host_group

    def sum(self, tensor: Tensor) -> Tensor:
        if self.mail:
            return self.gather(tensor).sum(0, dtype=tensor.dtype)
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor, group=self._group(tensor))
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every worker's tensor, all of one shape, stacked."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        if self.mail:
            self.mail.exchange([tensor.contiguous()] * self.size, list(stacked))
        else:
            dist.all_gather(list(stacked), tensor.contiguous(), group=self._group(tensor))
        return stacked

    def exchange(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        if self.mail:
            self.mail.exchange(tensor.contiguous().split(sent), result.split(received))
        else:
            dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=self._group(tensor))
        return result

    def wait(self) -> None:
        self.sum(torch.zeros(1))

    def share(self, mass: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a point in mass that is spread over the workers: is it in this one's part, and how far in?"""
        masses = self.gather(mass.double())
        bounds = torch.cat([torch.zeros_like(masses[:1]), masses.cumsum(0)])
        point = uniform * bounds[-1]
        return (bounds[self.rank] <= point) & (point < bounds[self.rank + 1]), point - bounds[self.rank]

    def draw(self, weights: Tensor, uniform: Tensor) -> Tensor:
        """A column [..., 1] in proportion to `weights`, whose columns are spread over the workers.

        All but the worker that holds the column get −1.
        """
        width = weights.shape[-1]
        first: Tensor | int = 0
        if width <= _STRETCH:
            running = weights.cumsum(-1)
        else:  # a running sum is slow and, this long, inexact: find the stretch first
            whole = width // _STRETCH * _STRETCH
            sums = (
                weights[..., :whole].unflatten(-1, (-1, _STRETCH)).sum(-1),
                weights[..., whole:].sum(-1, True),
            )
            running = torch.cat(sums, -1).double().cumsum(-1)
        mine, point = self.share(running[..., -1:], uniform)
        if width > _STRETCH:
            stretch = _first_above(running, point)
            point = point - running.gather(-1, (stretch - 1).clamp_min(0)) * (stretch > 0)
            columns = (first := stretch * _STRETCH) + torch.arange(_STRETCH, device=weights.device)
            running = (weights.gather(-1, columns.clamp_max(width - 1)) * (columns < width)).cumsum(-1)
        return torch.where(mine, (first + _first_above(running, point)).clamp_max(width - 1), -1)


def _first_above(running: Tensor, point: Tensor) -> Tensor:
    """Rounding must not carry a point past the last column that has weight."""
    total = running[..., -1:]
    inside = torch.minimum(point.to(total.dtype), torch.nextafter(total, total * 0))
    return torch.searchsorted(running, inside, right=True).clamp_max(running.shape[-1] - 1)


class Route:
    """Carries requests to the workers that own them, and answers back.

    `keys` [requests, k] describes each request; the attribute of that name holds those that arrived here.
    With no `owner`, every request goes to every worker and gets an answer from each.
    """

    def __init__(self, team: Team, owner: np.ndarray | None, keys: Index) -> None:
        self._team, self.keys = team, keys
        self._shape = (team.size if owner is None else 1, len(keys))
        if team.size == 1:
            return
        if owner is None:
            owner = np.repeat(np.arange(team.size), len(keys))
        self._order = stable_order(owner)
        sent = torch.from_numpy(np.bincount(owner, minlength=team.size))
        self._sent = sent.tolist()
        self._received = team.gather(sent)[:, team.rank].tolist()
        self.keys = self.ask(torch.from_numpy(keys)).numpy()

    def ask(self, values: Tensor) -> Tensor:
        """[requests, ...] → [arrived, ...]."""
        return self.send(values.expand(self._shape[0], *values.shape))

    def send(self, values: Tensor) -> Tensor:
        """[answers, requests, ...] → [arrived, ...]: the way that the answers' gradients take."""
        values = values.flatten(0, 1)
        if self._team.size == 1:
            return values
        ordered = values.index_select(0, upload(self._order, values.device))
        return self._team.exchange(ordered, self._sent, self._received)

    def answer(self, values: Tensor) -> Tensor:
        """[arrived, ...] → [answers, requests, ...]."""
        if self._team.size > 1:
            ordered = self._team.exchange(values, self._received, self._sent)
            values = torch.empty_like(ordered).index_copy_(0, upload(self._order, values.device), ordered)
        return values.unflatten(0, self._shape)
