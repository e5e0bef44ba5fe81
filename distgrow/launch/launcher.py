"""Run a function of (run, team) on workers: in this process, on a private Ray cluster, or on the user's."""

import contextlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from distgrow.catalog.home import host_bytes
from distgrow.catalog.team import Team
from distgrow.errors import UserError
from distgrow.launch.connection import cluster_address, ray_driver
from distgrow.launch.job import Crew, Job, Workers, worker_range
from distgrow.run.folder import Run


def local_crew(workers: Workers, device: str, long_job: bool = False) -> Crew:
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
    return Crew(count, count, "cuda" if gpus else "cpu", max(1, cores // count), host_bytes() / count)


def alone(device: str) -> Team:
    return Team(torch.device("cuda", torch.cuda.current_device())) if device == "cuda" else Team()


class Caller(Protocol):
    def call(self, function: str, *arguments: Any) -> Any: ...


@dataclass(frozen=True)
class Launch:
    run: Run
    crew: Crew
    driver: Caller | None  # a single local worker is this process

    def __call__(self, function: str, timeout: float = 1800, **arguments: Any) -> Any:
        """Call `module:name` on every worker, and return the first one's result."""
        if self.driver is None:
            return pkgutil.resolve_name(function)(self.run, alone(self.crew.device), **arguments)
        job = Job(function, self.run.path, self.run.shared, self.run.token, self.crew, timeout, arguments)
        return self.driver.call("distgrow.launch.fitting:fit", job)


@contextlib.contextmanager
def launched(
    run: Run, workers: Workers, device: str, address: str | None, long_job: bool = False
) -> Iterator[Launch]:
    """Start what the workers need. A private cluster comes up while the block goes on."""
    if (address := cluster_address(address)) is not None:
        with ray_driver(address, run.log) as driver:
            yield Launch(
                run, driver.call("distgrow.launch.resources:crew_of", worker_range(workers), device), driver
            )
    elif (crew := local_crew(workers, device, long_job)).most == 1:
        yield Launch(run, crew, None)
    else:
        with ray_driver(None, run.log, crew.most, crew.most * (crew.device == "cuda")) as driver:
            yield Launch(run, crew, driver)
