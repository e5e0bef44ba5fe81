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
from pathlib import Path
from typing import Any

import psutil

from distgrow.errors import WorkerError
from distgrow.launch.job import Cluster
from distgrow.launch.private import kill_descendants, private_environment
from distgrow.messages import logger
from distgrow.storage import files


def cluster_address(address: str | None) -> str | None:
    """The given address, or inside `ray job submit` the job's own cluster."""
    if address is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return os.environ.get("RAY_ADDRESS", "auto")
    return address


@dataclass(frozen=True)
class DriverClient:
    process: subprocess.Popen[bytes]
    log: files.Location

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def send(self, content: Any) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it may have refused the cluster already
            self.process.stdin.write(pickle.dumps(content))
            self.process.stdin.flush()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of the `Cluster` and these arguments, which may log to the user."""
        assert self.process.stdout is not None
        self.send(pickle.dumps((function, arguments)))
        kind = "message"
        while kind == "message":
            try:
                kind, content = pickle.load(self.process.stdout)
            except (EOFError, pickle.UnpicklingError):
                self.process.wait()
                kind, content = "error", WorkerError("Ray's driver died.")
            if kind == "message":
                logger.log(content[0], "%s", content[1])
        if kind == "result":
            return content
        raise (
            WorkerError(f"{content} The details are in {self.log}.")
            if type(content) is WorkerError
            else content
        )


@contextlib.contextmanager
def ray_driver(
    address: str | None, log: files.Location, cpus: int = 0, gpus: int = 0
) -> Iterator[DriverClient]:
    """On the user's cluster, or with no address on a private one of this size."""
    # Ray's sockets live here, and a socket's path has room for about a hundred bytes.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="dg-", dir=short, ignore_cleanup_errors=True) as scratch,
        files.growing(log) as notes,
        notes.open("a") as chatter,
    ):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "distgrow.launch.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=chatter,
            env=private_environment(Path(scratch)) if address is None else None,
            start_new_session=True,  # Ctrl-C is for the caller, who turns it into a checkpoint
        )
        try:
            driver = DriverClient(process, log)
            driver.send(Cluster(address, scratch, cpus, gpus, os.environ.get("HOME")))
            yield driver
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).suspend()  # or it might start more of Ray behind the sweep
            kill_descendants(process.pid)
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()
