"""What a Ray Train worker does: join the others, call the job's function, and explain a failure."""

import errno
import logging
import os
import pickle
import signal
import socket
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.actor import ActorHandle

from distgrow import process
from distgrow.errors import Stalled, UserError, WorkerError
from distgrow.launch.job import Cluster, Job
from distgrow.launch.monitor import Attempt, current_attempt
from distgrow.launch.resources import last_line
from distgrow.messages import logger
from distgrow.storage.run_folder import RunFolder
from distgrow.training.context import WorkerContext

if TYPE_CHECKING:  # torch is imported where it is used, since a sweep's driver imports this module too
    from distgrow.distributed.communicator import Communicator

_ROLL_CALL_SECONDS = 5
# torch raises a plain RuntimeError when a collective loses a peer, so only the text tells.
_SIGNS_OF_A_LOST_PEER = ("timed out", "timeout", "connection")


class _Sigterm:
    """Whether this process has received SIGTERM, and whether the job's function has learned of it."""

    def __init__(self) -> None:
        self._received = False
        self.was_noticed = False

    def handle(self, *_: object) -> None:
        self._received = True

    def check(self) -> bool:
        self.was_noticed = self._received
        return self.was_noticed


_sigterm = _Sigterm()


class _WarningHandler(logging.Handler):
    """A log handler that passes a worker's warnings to the monitor, and so to the user."""

    def __init__(self, monitor: ActorHandle) -> None:
        super().__init__(logging.WARNING)
        self._monitor = monitor

    def emit(self, record: logging.LogRecord) -> None:
        ray.get(self._monitor.warn.remote(record.getMessage()))


def set_up() -> str:
    """Prepare a new worker, and return its name. It runs on the main thread, as `signal.signal` must."""
    signal.signal(signal.SIGTERM, _sigterm.handle)
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo would go by the host's name
    rank = ray.train.get_context().get_world_rank()
    return f"Worker {rank} (process {os.getpid()} on {host})"


def take_threads(cluster: Cluster, threads: int) -> None:
    """Make a process of Ray's ready to compute: set its threads, and give it the user's home and modules."""
    process.owned = True
    if cluster.home is not None:
        os.environ["HOME"] = cluster.home
    for folder in cluster.import_path:
        if folder not in sys.path:
            sys.path.append(folder)  # last, so that it hides no installed package
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ["NUMBA_NUM_THREADS"] = str(threads)
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)


def is_stop_requested(job: Job) -> bool:
    try:
        return RunFolder(job.run).stop_request.exists()
    except OSError:  # the storage is out
        return False


def work(cluster: Cluster, job: Job, monitor: ActorHandle) -> Any:
    """Ray Train's function for each worker. It raises only `UserError`, `Stalled` and `WorkerError`."""
    attempt = current_attempt(monitor)
    rank = ray.train.get_context().get_world_rank()
    if rank == 0:
        logger.logger.addHandler(_WarningHandler(monitor))
    try:
        result = _call_function(cluster, job, attempt)
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"{attempt.workers[rank]} cannot write: {error}") from error
        if _is_lost_peer(error):
            absent = _roll_call(monitor, attempt, rank)
            if absent:
                raise _stalled(absent, error, job.timeout) from error
        raise WorkerError(f"{attempt.workers[rank]} failed: {last_line(error)}") from error
    # The function has stopped early, after a checkpoint. Failing now has Ray Train replace the workers.
    if _sigterm.was_noticed and not is_stop_requested(job):
        raise WorkerError(f"{attempt.workers[rank]} was told to end.")
    return result


def _call_function(cluster: Cluster, job: Job, attempt: Attempt) -> Any:
    take_threads(cluster, job.worker_spec.threads)
    if not RunFolder(job.run).manifest.exists():
        raise UserError(f"Not every node sees {job.run}. Put the run on storage that all nodes share.")
    comm = _join(cluster, job, attempt)
    from distgrow.retrieval.run import Run  # it loads Numba, which reads its number of threads only once

    context = WorkerContext(
        host=ray.util.get_node_ip_address(),
        terminated=_sigterm.check,
        preempted=lambda: ray.train.get_preemption_info() is not None,
        report=ray.train.report,
    )
    function = pickle.loads(job.function)
    return function(Run(job.run, job.token, job.shared), comm, context)


def _join(cluster: Cluster, job: Job, attempt: Attempt) -> "Communicator":
    """The communicator of the default process group. On the user's cluster, Ray has formed that group."""
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    from distgrow.distributed.communicator import Communicator

    is_cuda = job.worker_spec.device == "cuda"
    if cluster.is_private:
        rank = ray.train.get_context().get_world_rank()
        world_size = len(attempt.workers)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))  # DeepSpeed reads them
        dist.init_process_group(
            "nccl" if is_cuda else "gloo",
            store=dist.FileStore(os.path.join(cluster.scratch, f"store-{attempt.id}"), world_size),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=job.timeout),
        )
    device = get_device() if is_cuda else torch.device("cpu")
    return Communicator.joined(device, job.timeout)


def _is_lost_peer(error: Exception) -> bool:
    if not isinstance(error, RuntimeError | ray.exceptions.RayError):
        return False
    text = str(error).lower()
    return any(sign in text for sign in _SIGNS_OF_A_LOST_PEER)


def _roll_call(monitor: ActorHandle, attempt: Attempt, rank: int) -> list[str]:
    """The workers that hold up the others. All who were waiting give up together and answer; these do not."""
    ray.get(monitor.answer_roll_call.remote(attempt.id, rank))
    time.sleep(_ROLL_CALL_SECONDS)
    present = current_attempt(monitor).present
    return [name for other, name in enumerate(attempt.workers) if other not in present]


def _stalled(absent: list[str], error: Exception, timeout: float) -> Stalled:
    names = " and ".join(absent)
    if "timed out" in str(error).lower():
        return Stalled(f"{names} gave no answer for {timeout:g} s.")
    return Stalled(f"{names} died.")
