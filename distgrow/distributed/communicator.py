"""The workers of a run, and the collectives between them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distgrow.distributed.meter import Meter
from distgrow.distributed.transfer import CPU
from distgrow.errors import Damaged, UserError


@dataclass(frozen=True)
class Communicator:
    """One worker's access to the collectives. The default is a lone worker, for whom they cost nothing.

    Every worker must call the same collectives in the same order.
    """

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1
    host_group: dist.ProcessGroup | None = None  # gloo, for ids and counts, which never visit a GPU
    meter: Meter = field(default_factory=Meter)

    @staticmethod
    def joined(device: torch.device, timeout: float) -> Communicator:
        """Of torch's default process group, which must exist. `timeout` is in seconds."""
        host_group = None
        if device.type == "cuda":
            host_group = dist.new_group(timeout=timedelta(seconds=timeout), backend="gloo")
        return Communicator(device, dist.get_rank(), dist.get_world_size(), host_group)

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return None if tensor.is_cuda else self.host_group

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every worker's tensor. The argument is left as it is."""
        if self.world_size == 1:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        with self.meter.sending(2 * total.nbytes * (self.world_size - 1) // self.world_size):
            dist.all_reduce(total, group=self._group(total))
        return total

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every worker's tensor, all of one shape, stacked: [world_size, ...]."""
        if self.world_size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.world_size, *tensor.shape)
        with self.meter.sending(tensor.nbytes * (self.world_size - 1)):
            dist.all_gather(list(stacked), tensor.contiguous(), group=self._group(tensor))
        return stacked

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send worker w the next `sent[w]` rows of `tensor`, and get `received[w]` rows from it."""
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        rows_for_others = sum(sent) - sent[self.rank]
        with self.meter.sending(tensor.nbytes * rows_for_others // max(1, sum(sent))):
            dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=self._group(tensor))
        return result

    def gather_on_rank0(self, array: np.ndarray) -> np.ndarray:
        """Worker 0 gets all workers' arrays end to end, and the others get an empty one."""
        if self.world_size == 1:
            return array
        lengths = self.all_gather(torch.tensor(len(array))).tolist()
        sent = [len(array)] + [0] * (self.world_size - 1)
        received = lengths if self.rank == 0 else [0] * self.world_size
        return self.all_to_all(torch.from_numpy(array), sent, received).numpy()

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every worker's result of `work`, after a round trip through JSON.

        If one worker meets a `UserError` or an `OSError`, all raise it, so that none is left waiting.
        """
        if self.world_size == 1:
            return [work()]
        try:
            own_outcome = {"result": work()}
        except (UserError, OSError) as error:
            own_outcome = {"error": str(error), "damage": isinstance(error, Damaged)}
        outcomes = self._all_gather_json(own_outcome)
        for outcome in outcomes:
            if "error" in outcome:
                error_class = Damaged if outcome["damage"] else UserError
                raise error_class(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def run_on_rank0(self, work: Callable[[], Any]) -> Any:
        """As `run_on_all`, for work that only worker 0 does. Every worker gets its result."""
        return self.run_on_all(work if self.rank == 0 else lambda: None)[0]

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def _all_gather_json(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        text = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
        lengths = self.all_gather(torch.tensor(len(text))).tolist()
        texts = self.all_to_all(text.repeat(self.world_size), [len(text)] * self.world_size, lengths)
        return [json.loads(each.numpy().tobytes()) for each in texts.split(lengths)]
