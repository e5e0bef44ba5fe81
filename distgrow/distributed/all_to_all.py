"""Requests on their way to the workers that own them, and answers on their way back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import stable_order
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload


class AllToAllPlan:
    """Carries requests to the workers that own them, and answers back.

    `keys` [requests, k] describes each request; the attribute of that name holds those that arrived here.
    With no `owner`, every request goes to every worker and gets an answer from each.
    """

    def __init__(self, comm: Communicator, owner: np.ndarray | None, keys: IndexArray) -> None:
        self._comm, self.keys = comm, keys
        self._shape = (comm.world_size if owner is None else 1, len(keys))
        if comm.world_size == 1:
            return
        if owner is None:
            owner = np.repeat(np.arange(comm.world_size), len(keys))
        self._order = stable_order(owner)
        sent = torch.from_numpy(np.bincount(owner, minlength=comm.world_size))
        self._sent = sent.tolist()
        self._received = comm.all_gather(sent)[:, comm.rank].tolist()
        self.keys = self.ask(torch.from_numpy(keys)).numpy()

    def ask(self, values: Tensor) -> Tensor:
        """[requests, ...] → [arrived, ...]."""
        return self.send(values.expand(self._shape[0], *values.shape))

    def send(self, values: Tensor) -> Tensor:
        """[answers, requests, ...] → [arrived, ...]: the way that the answers' gradients take."""
        values = values.flatten(0, 1)
        if self._comm.world_size == 1:
            return values
        ordered = values.index_select(0, upload(self._order, values.device))
        return self._comm.all_to_all(ordered, self._sent, self._received)

    def answer(self, values: Tensor) -> Tensor:
        """[arrived, ...] → [answers, requests, ...]."""
        if self._comm.world_size > 1:
            ordered = self._comm.all_to_all(values, self._received, self._sent)
            values = torch.empty_like(ordered).index_copy_(0, upload(self._order, values.device), ordered)
        return values.unflatten(0, self._shape)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


class DispatchPlan:
    """A route to one owner that gradients follow. `columns` describe the requests that arrived here.

    With no `owner`, every request stays where it is.
    """

    def __init__(self, comm: Communicator, owner: np.ndarray | None, *columns: IndexArray) -> None:
        self.columns, self._route = list(columns), None
        if owner is not None:
            bits = [column.view(f"i{column.itemsize}") for column in columns]
            self._route = AllToAllPlan(comm, owner, np.stack(bits, 1))
            arrived = zip(self._route.keys.T, bits, columns, strict=True)
            self.columns = [keys.astype(some.dtype).view(column.dtype) for keys, some, column in arrived]

    def there(self, values: Tensor) -> Tensor:
        route = self._route
        return _AllToAll.apply(values, route.ask, lambda x: route.answer(x)[0]) if route else values

    def back(self, values: Tensor) -> Tensor:
        route = self._route
        return _AllToAll.apply(values, lambda x: route.answer(x)[0], route.ask) if route else values
