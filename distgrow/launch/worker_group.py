"""Call a function on a run's workers: in this process, on a private Ray cluster, or on the user's."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.host_memory import host_bytes
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.launch.job import Job, WorkerSpec, worker_range
from distgrow.options.commands import Workers
from distgrow.retrieval.run import Run
from distgrow.training.context import WorkerContext, do_nothing

Result = TypeVar("Result")

# By default. A few threads are faster than as many processes.
_CORES_PER_CPU_WORKER = 4
_MOST_CPU_WORKERS = 8


def local_worker_spec(workers: Workers, device: str, long_job: bool = False) -> WorkerSpec:
    """The workers that this machine gives. A range gets as many as there are GPUs or cores for."""
    cores = torch.get_num_threads()
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    asked = worker_range(workers)
    if asked is None:
        count = _default_workers(cores, gpus, long_job)
    else:
        least, most = asked
        count = max(least, min(most, gpus or cores))
    on_gpus = gpus > 0 or device == "cuda"
    if on_gpus and count > gpus:
        raise UserError(
            f"{count} GPU workers were asked for, but this machine has {gpus} GPUs. "
            "Ask for fewer, or use --set train.device=cpu."
        )
    return WorkerSpec(
        least=count,
        most=count,
        device="cuda" if on_gpus else "cpu",
        threads=max(1, cores // count),
        host_bytes=host_bytes() / count,
    )


def _default_workers(cores: int, gpus: int, long_job: bool) -> int:
    if gpus:
        return gpus
    if not long_job:  # it would not repay Ray's start-up
        return 1
    return max(1, min(cores // _CORES_PER_CPU_WORKER, _MOST_CPU_WORKERS))


def alone(device: str) -> Communicator:
    """The communicator of a single worker in this process."""
    if device == "cuda":
        return Communicator(torch.device("cuda", torch.cuda.current_device()))
    return Communicator()


class DriverProtocol(Protocol):
    """A way to call `function(cluster, *arguments)` in a process that is connected to Ray."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of a run. They are started anew for each call."""

    run: Run
    worker_spec: WorkerSpec
    driver: DriverProtocol | None  # None if the only worker is this process
    context: WorkerContext = field(default_factory=WorkerContext)  # of this process, if it is the worker

    def __call__(self, function: Callable[..., Result], timeout: float = 1800, **arguments: Any) -> Result:
        """Call `function(run, comm, **arguments)` on every worker, and return the result of rank 0."""
        return self.train(partial(_without_context, partial(function, **arguments)), timeout)

    def train(
        self,
        function: Callable[[Run, Communicator, WorkerContext], Result],
        timeout: float,
        restarts: int = 0,
    ) -> Result:
        """Call `function(run, comm, context)` on every worker, and return the result of rank 0.

        A worker waits `timeout` seconds for another. After a failure, Ray Train calls the function again
        on new workers, up to `restarts` times.
        """
        run = self.run
        if self.driver is None:
            return function(run, alone(self.worker_spec.device), self.context)
        job = Job(
            function=pickle.dumps(function),
            run=run.path,
            shared=run.shared,
            token=run.token,
            worker_spec=self.worker_spec,
            timeout=timeout,
            restarts=restarts,
        )
        return self.driver.call(driver_calls.fit, job)


def _without_context(
    function: Callable[..., Result], run: Run, comm: Communicator, context: WorkerContext
) -> Result:
    return function(run, comm)


@contextlib.contextmanager
def worker_group(
    run: Run,
    workers: Workers,
    device: str,
    address: str | None,
    long_job: bool = False,
    needs_process_group: bool = False,
    on_idle: Callable[[], None] = do_nothing,
) -> Iterator[WorkerGroup]:
    """Start what the workers need. A private cluster comes up while the block goes on.

    A single local worker is this process, unless it `needs_process_group`, which is global to a process.
    `on_idle` is called on this thread now and then while the workers train.
    """
    address = cluster_address(address)
    if address is not None:
        with ray_driver(address, run.log, on_idle=on_idle) as driver:
            spec = driver.call(driver_calls.cluster_worker_spec, worker_range(workers), device)
            yield WorkerGroup(run, spec, driver)
        return
    spec = local_worker_spec(workers, device, long_job)
    if spec.most == 1 and not needs_process_group:
        yield WorkerGroup(run, spec, None, WorkerContext(on_idle=on_idle))
        return
    gpus = spec.most if spec.device == "cuda" else 0
    with ray_driver(None, run.log, cpus=spec.most, gpus=gpus, on_idle=on_idle) as driver:
        yield WorkerGroup(run, spec, driver)
