"""What the launcher hands to the driver, and the driver to the workers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    function: str  # `module:name` of a function of (run, team)
    run: str
    workers: int | None  # None leaves it to the cluster's size
    device: str  # auto, cpu or cuda
    address: str | None  # None for a private cluster
    scratch: str  # a private folder on the driver's machine
    threads: int = 1  # of each worker
    home: str | None = None  # the user's own, which a private cluster hides from Ray
