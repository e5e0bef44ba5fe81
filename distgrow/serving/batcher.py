"""Requests wait for the model together, and are turned away when too many wait."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from distgrow.serving.requests import Answer, RecommendRequest

MOST_BATCH_COST = 1024  # see `RecommendRequest.cost`


class Overloaded(Exception):
    """The queue is full."""


class _Waiting(NamedTuple):
    """A request in the queue."""

    request: RecommendRequest
    answer: asyncio.Future[Answer]


class Batcher:
    """A queue before the model, which runs on one thread of its own.

    A batch is whatever came while the last one ran, so a lone request never waits.
    """

    def __init__(self, handle: Callable[[list[RecommendRequest]], list[Answer]], most_waiting: int) -> None:
        self._handle = handle
        self._most_waiting = most_waiting
        self._model_thread = ThreadPoolExecutor(1)
        self._queue: deque[_Waiting] = deque()
        self._draining: asyncio.Task[None] | None = None
        self.waiting = 0  # the cost of the requests in the queue

    async def __call__(self, request: RecommendRequest) -> Answer:
        cost = request.cost
        # An empty queue takes any request, however large.
        if self.waiting > 0 and self.waiting + cost > self._most_waiting:
            raise Overloaded
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue.append(_Waiting(request, answer))
        self.waiting += cost
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            batch = self._take_batch()
            requests = [waiting.request for waiting in batch]
            outcomes = await loop.run_in_executor(self._model_thread, self._outcomes, requests)
            for waiting, outcome in zip(batch, outcomes, strict=True):
                if waiting.answer.done():  # its client has left
                    continue
                if isinstance(outcome, Exception):
                    waiting.answer.set_exception(outcome)
                else:
                    waiting.answer.set_result(outcome)

    def _take_batch(self) -> list[_Waiting]:
        batch = []
        cost = 0
        while self._queue and cost < MOST_BATCH_COST:
            waiting = self._queue.popleft()
            batch.append(waiting)
            cost += waiting.request.cost
        self.waiting -= cost
        return batch

    def _outcomes(self, requests: list[RecommendRequest]) -> list[Answer | Exception]:
        """A batch that fails is tried again one by one, so that a request takes no other down with it."""
        try:
            return list(self._handle(requests))
        except Exception as error:
            if len(requests) == 1:
                return [error]
            return [self._outcomes([request])[0] for request in requests]
