"""The driver process, which talks to Ray on the caller's behalf. `driver_client` is the other end.

Its stdin is a socket to the caller, and all that crosses it is pickled. First comes the `Cluster`, and then
calls. A call is answered with any number of `Message`s and then one `Outcome`.
"""

import contextlib
import logging
import os
import pickle
import queue
import shutil
import signal
import threading
import traceback
from multiprocessing.connection import Connection

import ray

from distgrow import process
from distgrow.errors import UserError, WorkerError
from distgrow.launch import resources
from distgrow.launch.driver_client import Message, Outcome
from distgrow.launch.job import Cluster
from distgrow.launch.private import kill_descendants
from distgrow.messages import logger

_OBJECT_STORE_BYTES = 80 << 20  # nothing large passes through the object store


class _Replies(logging.Handler):
    """The channel back to the caller, for log records and for the outcomes of calls."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, reply: Message | Outcome) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.send_bytes(pickle.dumps(reply))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Message(record.levelno, record.getMessage()))


def _start_ray(cluster: Cluster) -> None:
    if cluster.address is not None:
        resources.connect(cluster.address)
    else:
        # Ray puts this process's working folder first on every worker's sys.path, where a file of the
        # user's would hide an installed package. Workers add the user's folders last instead.
        with contextlib.chdir(cluster.scratch):
            ray.init(
                "local",
                num_cpus=cluster.cpus,
                num_gpus=cluster.gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
            )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the caller gets it too, and wants a checkpoint first


def _receive_calls(connection: Connection, calls: queue.Queue[bytes], cluster: Cluster) -> None:
    """Queue the calls until the caller's end closes, as it does however the caller dies. Then end all."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.put(connection.recv_bytes())
    kill_descendants(os.getpid())
    shutil.rmtree(cluster.scratch, ignore_errors=True)
    os._exit(1)


def _failure(error: Exception) -> Outcome:
    """The error in a form that the caller can unpickle without Ray. Its traceback goes to the log."""
    if isinstance(error, UserError):
        return Outcome(error=error)
    traceback.print_exception(error)
    return Outcome(error=WorkerError(resources.last_line(error)))


def _detach_stdin() -> Connection:
    """Ray's processes would inherit the socket, and keep it open after this process has died."""
    connection = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection


def main() -> None:
    process.owned = True
    connection = _detach_stdin()
    cluster: Cluster = pickle.loads(connection.recv_bytes())
    replies = _Replies(connection)
    logger.logger.addHandler(replies)
    calls: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_receive_calls, args=(connection, calls, cluster)).start()
    try:
        _start_ray(cluster)
    except Exception as error:
        replies.send(_failure(error))  # it answers the first call
        return
    while True:
        try:
            function, arguments = pickle.loads(calls.get())
            replies.send(Outcome(result=function(cluster, *arguments)))
        except Exception as error:
            replies.send(_failure(error))


if __name__ == "__main__":
    main()
