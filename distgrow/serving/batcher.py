"""Requests wait for the model together, and are turned away when too many wait."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distgrow.serving.requests import RecommendRequest

MOST_BATCH = 1024  # in `RecommendRequest.cost`


class Overloaded(Exception):
    pass


class Batcher:
    """A batch is whatever came while the last one ran, so a lone request never waits."""

    def __init__(self, answer: Callable[[list[RecommendRequest]], list[Any]], most_waiting: int) -> None:
        self._answer, self._most, self._thread = answer, most_waiting, ThreadPoolExecutor(1)
        self._queue: deque[tuple[RecommendRequest, asyncio.Future[Any]]] = deque()
        self._working: asyncio.Task[None] | None = None
        self.waiting = 0  # in `RecommendRequest.cost`

    async def __call__(self, ask: RecommendRequest) -> Any:
        if self.waiting and self.waiting + ask.cost > self._most:
            raise Overloaded
        future = asyncio.get_running_loop().create_future()
        self._queue.append((ask, future))
        self.waiting += ask.cost
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self._queue:
            batch, cost = [], 0
            while self._queue and cost < MOST_BATCH:
                batch.append(self._queue.popleft())
                cost += batch[-1][0].cost
            self.waiting -= cost
            asks = [ask for ask, _ in batch]
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._apart, asks)
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():  # its client may have left
                    (future.set_exception if isinstance(answer, Exception) else future.set_result)(answer)

    def _apart(self, asks: list[RecommendRequest]) -> list[Any]:
        """A request that fails takes no other with it."""
        try:
            return self._answer(asks)
        except Exception as error:
            return [error] if len(asks) == 1 else [self._apart([ask])[0] for ask in asks]
