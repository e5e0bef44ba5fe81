"""All-to-all routes: `dispatch` takes requests to the workers that own them, and `combine` brings answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import stable_order
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import upload


class Route:
    """The way from a worker's requests to those that answer them. On this one, nothing leaves the worker.

    In the shapes, `requests` are this worker's own, `arrived` are those that it has to answer, and
    `answers` is the number of workers that answer each request.
    """

    def dispatch(self, values: Tensor) -> Tensor:
        """[requests, ...] → [arrived, ...]: every worker that answers a request gets the same value."""
        return values

    def dispatch_each(self, values: Tensor) -> Tensor:
        """[answers, requests, ...] → [arrived, ...]: the inverse of `combine`, which gradients take."""
        return values.flatten(0, 1)

    def combine(self, values: Tensor) -> Tensor:
        """[arrived, ...] → [answers, requests, ...]."""
        return values[None]


class AllToAllPlan(Route):
    """A route among workers. Making one is a collective, and so is each of its methods.

    Request r goes to worker `owner[r]`. With no `owner`, every request goes to every worker.
    `keys` [requests, k] describes the requests, and the attribute `keys` [arrived, k] those that arrived.
    """

    def __init__(self, comm: Communicator, owner: np.ndarray | None, keys: np.ndarray) -> None:
        self._comm = comm
        self._requests = len(keys)
        self._answers = comm.world_size if owner is None else 1
        self.keys = keys
        if comm.world_size == 1:
            return
        if owner is None:
            owner = np.repeat(np.arange(comm.world_size), len(keys))
        self._by_owner = stable_order(owner)
        sent = torch.from_numpy(np.bincount(owner, minlength=comm.world_size))
        self._sent = sent.tolist()
        self._received = comm.all_gather(sent)[:, comm.rank].tolist()
        self.keys = self.dispatch(torch.from_numpy(keys)).numpy()

    def dispatch(self, values: Tensor) -> Tensor:
        return self.dispatch_each(values.expand(self._answers, *values.shape))

    def dispatch_each(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        if self._comm.world_size == 1:
            return values
        outgoing = values.index_select(0, upload(self._by_owner, values.device))
        return self._comm.all_to_all(outgoing, self._sent, self._received)

    def combine(self, values: Tensor) -> Tensor:
        if self._comm.world_size > 1:
            incoming = self._comm.all_to_all(values, self._received, self._sent)
            values = torch.empty_like(incoming)
            values.index_copy_(0, upload(self._by_owner, values.device), incoming)
        return values.unflatten(0, (self._answers, self._requests))


class _AllToAll(torch.autograd.Function):
    """An exchange of values, whose gradients take the opposite way."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        exchange: Callable[[Tensor], Tensor],
        opposite: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.opposite = opposite
        return exchange(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(gradient), None, None


@dataclass(frozen=True)
class DispatchPlan:
    """A differentiable route, on which each request has one owner. By default nothing leaves the worker."""

    route: AllToAllPlan | None = None

    @staticmethod
    def to_owners(
        comm: Communicator, owner: np.ndarray, *columns: np.ndarray
    ) -> tuple[DispatchPlan, list[np.ndarray]]:
        """The plan, and the `columns` [requests] of the requests that arrived. A collective."""
        # Columns of any type travel in one message, as integers with the same bits.
        as_integers = [column.view(f"i{column.itemsize}") for column in columns]
        route = AllToAllPlan(comm, owner, np.stack(as_integers, 1))
        arrived = [
            keys.astype(f"i{column.itemsize}").view(column.dtype)
            for keys, column in zip(route.keys.T, columns, strict=True)
        ]
        return DispatchPlan(route), arrived

    def dispatch(self, values: Tensor) -> Tensor:
        """[requests, ...] → [arrived, ...]."""
        if self.route is None:
            return values
        return _AllToAll.apply(values, self.route.dispatch, self._only_answer)

    def combine(self, values: Tensor) -> Tensor:
        """[arrived, ...] → [requests, ...]."""
        if self.route is None:
            return values
        return _AllToAll.apply(values, self._only_answer, self.route.dispatch)

    def _only_answer(self, values: Tensor) -> Tensor:
        assert self.route is not None
        return self.route.combine(values)[0]
