"""What the launcher hands to the driver, and the driver to the workers."""

from dataclasses import dataclass

from distgrow.errors import UserError
from distgrow.storage.files import Location

Workers = int | str | tuple[int, int] | None  # as a user gives them: 8, "4:8" or (4, 8)


def worker_range(workers: Workers) -> tuple[int, int] | None:
    if workers is None:
        return None
    ends = (
        workers.split(":")
        if isinstance(workers, str)
        else workers
        if isinstance(workers, tuple)
        else [workers]
    )
    try:
        least, most = (int(str(end)) for end in (ends if len(ends) > 1 else [*ends, *ends]))
    except ValueError:
        raise UserError(f"--workers takes a number or MIN:MAX, not {workers!r}.") from None
    if least < 1:
        raise UserError(f"--workers must be at least 1, not {least}.")
    if least > most:
        raise UserError(f"--workers takes MIN:MAX, and {least} is more than {most}.")
    return least, most


@dataclass(frozen=True)
class Cluster:
    address: str | None  # None for a private one
    scratch: str  # a private folder on the driver's machine
    cpus: int = 0  # of a private one
    gpus: int = 0
    home: str | None = None  # the user's own, which a private one hides from Ray


@dataclass(frozen=True)
class WorkerSpec:
    """The workers that a job gets."""

    least: int
    most: int
    device: str  # cpu or cuda
    threads: int  # of each
    host_bytes: float  # of memory for each, if there are only `least`; infinite where it is not known


@dataclass(frozen=True)
class Job:
    """What each worker of a group is to run."""

    function: bytes  # of (run, comm, context); pickled, so that only the workers import its module and torch
    run: Location
    shared: Location | None
    token: str | None
    worker_spec: WorkerSpec
    timeout: float
