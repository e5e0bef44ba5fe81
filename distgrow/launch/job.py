"""What the caller hands to the driver process, and the driver to the workers."""

from dataclasses import dataclass

from distgrow.errors import UserError
from distgrow.options.commands import Workers
from distgrow.storage.files import Location


def worker_range(workers: Workers) -> tuple[int, int] | None:
    """The least and the most workers that the user asks for, or None if distgrow is to choose."""
    if workers is None:
        return None
    given = workers if isinstance(workers, tuple) else str(workers).split(":")
    bounds = [str(bound) for bound in given]  # so that 1.5 is refused, and not rounded
    if len(bounds) == 1:
        bounds = [bounds[0], bounds[0]]
    try:
        least, most = map(int, bounds)
    except ValueError:
        raise UserError(f"--workers takes a number or MIN:MAX, not {workers!r}.") from None
    if least < 1:
        raise UserError(f"--workers must be at least 1, not {least}.")
    if least > most:
        raise UserError(f"--workers takes MIN:MAX, and {least} is more than {most}.")
    return least, most


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster: the user's own, or a private one that distgrow starts on this machine."""

    address: str | None  # None for a private one
    scratch: str  # a temporary folder on the driver's machine
    # The rest describes a private cluster.
    cpus: int = 0
    gpus: int = 0
    home: str | None = None  # the user's home folder, which is hidden from Ray and given back to workers
    import_path: tuple[str, ...] = ()  # the folders in which workers look for the user's own modules

    @property
    def is_private(self) -> bool:
        return self.address is None


@dataclass(frozen=True)
class WorkerSpec:
    """The number of workers that a job gets, and the resources of each. It is elastic if least < most."""

    least: int
    most: int
    device: str  # cpu or cuda
    threads: int
    host_bytes: float  # of memory, when there are `least` workers; infinite where it is not known


@dataclass(frozen=True)
class Job:
    """A function for Ray Train to call on every worker, and the run that it works on."""

    function: bytes  # of (run, comm, context); pickled, so that only the workers import its module
    run: Location
    shared: Location | None  # as in `RunFolder`
    token: str | None  # as in `RunFolder`
    worker_spec: WorkerSpec
    timeout: float  # seconds that a worker waits for another
    restarts: int = 0  # times that Ray Train starts the workers again after a failure
