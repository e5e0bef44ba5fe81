"""The caller's end of the driver process.

Ray runs under a process of its own. So its environment, its output and its signal handlers stay out of the
caller, and it starts up while the caller does other work.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

import psutil

from distgrow.errors import UserError, WorkerError
from distgrow.launch.job import Cluster
from distgrow.launch.private import kill_descendants, private_environment
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.training.context import do_nothing

Result = TypeVar("Result")

_IDLE_SECONDS = 0.2  # between calls of `on_idle`
_LONGEST_TEMP_PATH = 23  # Ray's sockets live under it, and a socket's path has about a hundred bytes


@dataclass(frozen=True)
class Message:
    """A log record of the driver's, for the user."""

    level: int
    text: str


@dataclass(frozen=True)
class Outcome:
    """What a call returned or raised."""

    result: Any = None
    error: UserError | WorkerError | None = None


def cluster_address(address: str | None) -> str | None:
    """The given address, or inside `ray job submit` the job's own cluster."""
    if address is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return os.environ.get("RAY_ADDRESS", "auto")
    return address


@dataclass(frozen=True)
class DriverClient:
    """A connection to a driver process."""

    connection: Connection
    log: files.Location  # where the driver's and Ray's output goes
    on_idle: Callable[[], None]  # called on the caller's thread while a call waits

    def send(self, content: object) -> None:
        with contextlib.suppress(ConnectionError):  # if the driver has died, the next receive says so
            self.connection.send_bytes(pickle.dumps(content))

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Have the driver call `function(cluster, *arguments)`, and pass on what that logs meanwhile."""
        self.send((function, arguments))
        reply = self._receive()
        while isinstance(reply, Message):
            logger.log(reply.level, "%s", reply.text)
            reply = self._receive()
        if isinstance(reply.error, WorkerError):
            raise WorkerError(f"{reply.error} The details are in {self.log}.")
        if reply.error is not None:
            raise reply.error
        return reply.result

    def _receive(self) -> Message | Outcome:
        while not self.connection.poll(_IDLE_SECONDS):
            self.on_idle()
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return Outcome(error=WorkerError("Ray's driver died."))


@contextlib.contextmanager
def ray_driver(
    address: str | None,
    log: files.Location,
    cpus: int = 0,
    gpus: int = 0,
    on_idle: Callable[[], None] = do_nothing,
) -> Iterator[DriverClient]:
    """Start a driver on the user's cluster or, with no address, on a private one of this size.

    The driver and all that it has started end with the block.
    """
    connection, drivers_end = Pipe()
    with (
        connection,
        _scratch_folder() as scratch,
        files.growing(log) as local_log,
        local_log.open("a") as output,
    ):
        if address is None:
            cluster = Cluster(None, scratch, cpus, gpus, os.environ.get("HOME"), _import_path())
            environment = private_environment(Path(scratch))
        else:
            cluster = Cluster(address, scratch)
            environment = None
        with drivers_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "distgrow.launch.driver"],
                stdin=drivers_end.fileno(),
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller, who turns it into a checkpoint
            )
        try:
            driver = DriverClient(connection, log, on_idle)
            driver.send(cluster)
            yield driver
        finally:
            _kill_driver(process)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    if len(parent) > _LONGEST_TEMP_PATH:
        parent = "/tmp"
    return tempfile.TemporaryDirectory(prefix="dg-", dir=parent, ignore_cleanup_errors=True)


def _import_path() -> tuple[str, ...]:
    """This process's sys.path, and then its working folder."""
    return tuple(os.path.abspath(folder) for folder in (*sys.path, os.curdir))


def _kill_driver(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(process.pid).suspend()  # or it might start more processes while these are killed
    kill_descendants(process.pid)
    process.kill()
    process.wait()
