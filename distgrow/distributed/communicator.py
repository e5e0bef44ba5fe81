"""The workers of a run, and the collectives between them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distgrow.distributed.mail import Mail
from distgrow.distributed.meter import Meter
from distgrow.distributed.transfer import CPU
from distgrow.errors import Damaged, UserError

_STRETCH = 1024
_MAILED_SUM = 1 << 20  # bytes; a sum by mail needs room for every worker's part


@dataclass(frozen=True)
class Communicator:
    """Every worker must call the same collectives in the same order. A team of one calls none."""

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # gloo, for ids and counts, which never visit a GPU
    mail: Mail | None = None  # stands in for gloo among CPU workers of one machine
    meter: Meter = field(default_factory=Meter)

    @staticmethod
    def joined(device: torch.device, local: Path | None, timeout: float) -> Communicator:
        """The default process group's team. `local` is a private folder, if all are on one machine."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if device.type == "cuda":
            return Communicator(
                device, rank, size, host_group=dist.new_group(None, timedelta(seconds=timeout), "gloo")
            )
        return Communicator(device, rank, size, mail=Mail(local, rank, size, timeout) if local else None)

    def _group(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self.host_group

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.mail and tensor.nbytes < _MAILED_SUM:
            return self.all_gather(tensor).sum(0, dtype=tensor.dtype)
        if self.world_size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            with self.meter.sending(2 * tensor.nbytes * (self.world_size - 1) // self.world_size):
                dist.all_reduce(tensor, group=self._group(tensor))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every worker's tensor, all of one shape, stacked."""
        if self.world_size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        with self.meter.sending(tensor.nbytes * (self.world_size - 1)):
            if self.mail:
                self.mail.exchange([tensor.contiguous()] * self.world_size, list(stacked))
            else:
                dist.all_gather(list(stacked), tensor.contiguous(), group=self._group(tensor))
        return stacked

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        with self.meter.sending(tensor.nbytes * (sum(sent) - sent[self.rank]) // max(1, sum(sent))):
            if self.mail:
                self.mail.exchange(tensor.contiguous().split(sent), result.split(received))
            else:
                dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=self._group(tensor))
        return result

    def gather_on_rank0(self, array: np.ndarray) -> np.ndarray:
        """The first worker gets all arrays end to end, and the others an empty one."""
        if self.world_size == 1:
            return array
        sizes = self.all_gather(torch.tensor(len(array))) * (self.rank == 0)
        return self.all_to_all(
            torch.from_numpy(array), [len(array)] + [0] * (self.world_size - 1), sizes.tolist()
        ).numpy()

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every worker's result, as JSON carries it. If a file fails one worker, all raise that error."""
        if self.world_size == 1:
            return [work()]
        try:
            outcome = {"result": work()}
        except (UserError, OSError) as error:
            outcome = {"error": str(error), "damage": isinstance(error, Damaged)}
        text = torch.frombuffer(bytearray(json.dumps(outcome).encode()), dtype=torch.uint8)
        sizes = self.all_gather(torch.tensor(len(text))).tolist()
        texts = self.all_to_all(text.repeat(self.world_size), [len(text)] * self.world_size, sizes).split(
            sizes
        )
        outcomes = [json.loads(each.numpy().tobytes()) for each in texts]
        for failed in (each for each in outcomes if "error" in each):
            raise (Damaged if failed["damage"] else UserError)(failed["error"])
        return [each["result"] for each in outcomes]

    def run_on_rank0(self, work: Callable[[], Any]) -> Any:
        """As `each`, for work that only the first worker does."""
        return self.run_on_all(work if self.rank == 0 else lambda: None)[0]

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def share(self, mass: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a point in mass that is spread over the workers: is it in this one's part, and how far in?"""
        masses = self.all_gather(mass.double())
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
