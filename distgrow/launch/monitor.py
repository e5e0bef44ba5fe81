"""A small Ray actor that knows a job's workers, so that a failure can be put down to one of them."""

import contextlib
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgrow.messages import logger

_RELAY_SECONDS = 0.5  # between the driver's looks for new warnings


@dataclass
class Attempt:
    """One start of a job's workers. Ray Train makes another after a failure, or to resize an elastic job."""

    workers: list[str]  # by rank, each as "Worker 0 (process 123 on 10.0.0.1)"
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    present: set[int] = field(default_factory=set)  # the ranks that have answered the roll call
    failure: str | None = None


class Monitor:
    """The actor's state: the current attempt, and the warnings that the user has yet to see.

    The workers, Ray Train's controller and the driver all call it.
    """

    def __init__(self, may_restart: bool) -> None:
        self._may_restart = may_restart
        self._attempt = Attempt(workers=[])
        self._warnings: list[str] = []

    def begin_attempt(self, workers: list[str]) -> None:
        if self._attempt.failure is not None:
            self.warn("Starting the workers again, from the last checkpoint.")
        self._attempt = Attempt(workers)

    def attempt(self) -> Attempt:
        return self._attempt

    def answer_roll_call(self, attempt_id: str, rank: int) -> None:
        if attempt_id == self._attempt.id:
            self._attempt.present.add(rank)

    def record_failure(self, failure: str) -> None:
        """Keep an attempt's first failure, since the later ones follow from it."""
        if self._attempt.failure is not None:
            return
        self._attempt.failure = failure
        if self._may_restart:  # said at once, since a restart may have to wait for a node
            self.warn(failure)

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def take_warnings(self) -> list[str]:
        warnings = self._warnings
        self._warnings = []
        return warnings


def current_attempt(monitor: ActorHandle) -> Attempt:
    return cast(Attempt, ray.get(monitor.attempt.remote()))


@contextlib.contextmanager
def monitoring(may_restart: bool) -> Iterator[ActorHandle]:
    """Start a `Monitor`, and log its warnings in this process for as long as the block lasts."""
    # On this node it outlives the loss of any other.
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_class = ray.remote(Monitor).options(num_cpus=0, scheduling_strategy=this_node)
    monitor = cast(ActorHandle, actor_class.remote(may_restart))
    done = threading.Event()
    relay = threading.Thread(target=_relay_warnings, args=(monitor, done), daemon=True)
    relay.start()
    try:
        yield monitor
    finally:
        done.set()
        relay.join()
        ray.kill(monitor)


def _relay_warnings(monitor: ActorHandle, done: threading.Event) -> None:
    is_last_look = False
    while not is_last_look:
        is_last_look = done.wait(_RELAY_SECONDS)
        warnings: list[str] = ray.get(monitor.take_warnings.remote())
        for warning in warnings:
            logger.warning("%s", warning)
