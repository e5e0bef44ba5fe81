"""The process that talks to Ray. It reads calls from stdin, and answers each on stdout, all as pickles."""

import contextlib
import logging
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from typing import IO, Any

import ray

from distgrow import process
from distgrow.errors import UserError, WorkerError
from distgrow.launch import resources
from distgrow.launch.job import Cluster
from distgrow.launch.private import kill_descendants
from distgrow.messages import logger


def _start(cluster: Cluster) -> None:
    if cluster.address is not None:
        resources.connect(cluster.address)
    else:
        small = 80 << 20  # nothing large passes through the object store
        ray.init(
            "local",
            num_cpus=cluster.cpus,
            num_gpus=cluster.gpus,
            include_dashboard=False,
            object_store_memory=small,
        )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher gets it too, and wants a checkpoint first


def _watch_launcher(cluster: Cluster, calls: queue.Queue[Any]) -> None:
    """Stdin closes when the launcher dies, however it dies. Nothing may outlive it."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    kill_descendants(os.getpid())
    shutil.rmtree(cluster.scratch, ignore_errors=True)
    os._exit(1)


class _Replies(logging.Handler):
    """Messages for the user travel ahead of a call's outcome."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe = pipe

    def send(self, kind: str, content: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._pipe.write(pickle.dumps((kind, content)))
            self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("message", (record.levelno, record.getMessage()))


def main() -> None:
    replies, cluster = _Replies(os.fdopen(os.dup(1), "wb")), pickle.load(sys.stdin.buffer)
    os.dup2(2, 1)
    process.owned = True
    logger.logger.addHandler(replies)
    calls: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_watch_launcher, args=(cluster, calls)).start()
    while True:
        try:
            if not ray.is_initialized():
                _start(cluster)
            function, arguments = pickle.loads(calls.get())
            replies.send("result", function(cluster, *arguments))
        except Exception as error:
            if not isinstance(error, UserError):
                traceback.print_exc()
            known = isinstance(error, UserError | WorkerError)
            replies.send("error", error if known else WorkerError(resources.last_line(error)))
            if not ray.is_initialized():
                return


if __name__ == "__main__":
    main()
