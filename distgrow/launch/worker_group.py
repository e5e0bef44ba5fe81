"""Run a function of (run, team) on workers: in this process, on a private Ray cluster, or on the user's."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.host_memory import host_bytes
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.launch.job import Job, Workers, WorkerSpec, worker_range
from distgrow.retrieval.run import Run
from distgrow.training.context import WorkerContext


def local_worker_spec(workers: Workers, device: str, long_job: bool = False) -> WorkerSpec:
    """What this machine gives. A range gets as many workers as there are GPUs or cores for."""
    asked, cores = worker_range(workers), torch.get_num_threads()
    gpus, least = torch.cuda.device_count() if device != "cpu" else 0, asked[0] if asked else 1
    if (gpus or device == "cuda") and least > gpus:
        raise UserError(
            f"{least} GPU workers were asked for, but this machine has {gpus} GPUs. "
            "Ask for fewer, or use --set train.device=cpu."
        )
    # A few threads beat as many processes, and only a long job repays Ray's start-up.
    usual = gpus or (min(max(1, cores // 4), 8) if long_job else 1)
    count = max(least, min(asked[1], gpus or cores)) if asked else usual
    return WorkerSpec(count, count, "cuda" if gpus else "cpu", max(1, cores // count), host_bytes() / count)


def alone(device: str) -> Communicator:
    return (
        Communicator(torch.device("cuda", torch.cuda.current_device()))
        if device == "cuda"
        else Communicator()
    )


class DriverProtocol(Protocol):
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


@dataclass(frozen=True)
class WorkerGroup:
    run: Run
    worker_spec: WorkerSpec
    driver: DriverProtocol | None  # a single local worker is this process

    context: WorkerContext = field(default_factory=WorkerContext)  # of a worker that is this process

    def __call__(self, function: Callable[..., Any], timeout: float = 1800, **arguments: Any) -> Any:
        """Call `function(run, comm, **arguments)` on every worker, and return the first one's result."""
        return self.train(partial(_without_context, partial(function, **arguments)), timeout)

    def train(self, function: Callable[[Run, Communicator, WorkerContext], Any], timeout: float) -> Any:
        """As a plain call, for a function that reports metrics and can be told to stop."""
        run = self.run
        if self.driver is None:
            return function(run, alone(self.worker_spec.device), self.context)
        job = Job(pickle.dumps(function), run.path, run.shared, run.token, self.worker_spec, timeout)
        return self.driver.call(driver_calls.fit, job)


def _without_context(
    function: Callable[..., Any], run: Run, comm: Communicator, context: WorkerContext
) -> Any:
    return function(run, comm)


@contextlib.contextmanager
def worker_group(
    run: Run, workers: Workers, device: str, address: str | None, long_job: bool = False
) -> Iterator[WorkerGroup]:
    """Start what the workers need. A private cluster comes up while the block goes on."""
    if (address := cluster_address(address)) is not None:
        with ray_driver(address, run.log) as driver:
            yield WorkerGroup(
                run, driver.call(driver_calls.cluster_worker_spec, worker_range(workers), device), driver
            )
    elif (worker_spec := local_worker_spec(workers, device, long_job)).most == 1:
        yield WorkerGroup(run, worker_spec, None)
    else:
        with ray_driver(
            None, run.log, worker_spec.most, worker_spec.most * (worker_spec.device == "cuda")
        ) as driver:
            yield WorkerGroup(run, worker_spec, driver)
