"""What a Ray Train worker does: join the others, then call the job's function."""

import logging.handlers
import os
import pickle
import socket
import threading
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.experimental import internal_kv
from ray.train.collective import broadcast_from_rank_zero

from distgrow import process
from distgrow.errors import Stalled, UserError
from distgrow.launch.job import Cluster, Job
from distgrow.messages import logger
from distgrow.training.context import WorkerContext

if TYPE_CHECKING:  # only workers pay for importing torch: the driver and Ray's controller import this too
    from distgrow.distributed.communicator import Communicator

TERMINATED = threading.Event()
_JOINING = 600  # seconds, at least, that the slowest worker gets to start
_ROLL_CALL = 5  # seconds


def take_threads(cluster: Cluster, threads: int) -> None:
    process.owned = True
    if cluster.address is None and cluster.home is not None:
        os.environ["HOME"] = cluster.home
    os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = str(threads)
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)


def work(cluster: Cluster, job: Job) -> tuple[Any, list[str]]:
    """The function's result, and the warnings that it gave."""
    take_threads(cluster, job.worker_spec.threads)
    from distgrow.retrieval.run import Run

    context, attempt = ray.train.get_context(), broadcast_from_rank_zero(uuid.uuid4().hex)
    rank, size, heard = (
        context.get_world_rank(),
        context.get_world_size(),
        logging.handlers.BufferingHandler(1000),
    )
    heard.setLevel(logging.WARNING)
    logger.logger.addHandler(heard)
    run = Run(job.run, job.token, job.shared)
    worker_context = WorkerContext(
        ray.util.get_node_ip_address(),
        TERMINATED.is_set,
        lambda: bool(ray.train.get_preemption_info()),
        ray.train.report,
    )
    if not run.manifest.exists():
        raise UserError(f"Not every node sees {run.path}. Put the run on storage that all nodes share.")
    comm = _join(cluster, job, attempt, rank, size)
    places = comm.run_on_all(lambda: f"process {os.getpid()} on {worker_context.host}")
    try:
        result = pickle.loads(job.function)(run, comm, worker_context)
    except RuntimeError as error:
        lost_touch = any(
            sign in str(error).lower() for sign in ("timed out", "timeout", "connection", "is gone")
        )
        if lost_touch and (absent := _absent(attempt, rank, size)):
            named = " and ".join(f"Worker {number} ({places[number]})" for number in absent)
            late = "timed out" in str(error).lower()
            raise Stalled(
                f"{named} {f'gave no answer for {job.timeout:g} s' if late else 'died'}."
            ) from error
        raise
    return result, [record.getMessage() for record in heard.buffer]


def _join(cluster: Cluster, job: Job, attempt: str, rank: int, size: int) -> "Communicator":
    import torch
    import torch.distributed as dist

    from distgrow.distributed.communicator import Communicator

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    device, local, patience = torch.device("cpu"), None, timedelta(seconds=max(_JOINING, job.timeout))
    if job.worker_spec.device == "cuda":
        device = torch.device(
            "cuda", os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))
        )
        torch.cuda.set_device(device)
    store: dist.Store
    if cluster.address is None:  # a TCPStore would listen on every interface
        (local := Path(cluster.scratch, attempt)).mkdir(exist_ok=True)
        store = dist.FileStore(str(local / "store"), size)
    else:
        host = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():  # gloo would go by the host's name
            if any(each.address == host and each.family == socket.AF_INET for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        if rank == 0:
            store = dist.TCPStore(host, 0, size, is_master=True, timeout=patience, wait_for_workers=False)
            broadcast_from_rank_zero((host, store.port))
        else:
            host, port = broadcast_from_rank_zero(None)
            store = dist.TCPStore(host, port, size, timeout=patience)
    store.set(f"ready {rank}", "")
    store.wait([f"ready {number}" for number in range(size)], patience)
    backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=job.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return Communicator.joined(device, local, job.timeout)


def _absent(attempt: str, rank: int, size: int) -> list[int]:
    """All who were waiting give up together, and answer a roll call. Those who held them up do not."""
    keys = [f"distgrow {attempt} {number}" for number in range(size)]
    internal_kv._internal_kv_put(keys[rank], b"")
    time.sleep(_ROLL_CALL)
    return [number for number, key in enumerate(keys) if not internal_kv._internal_kv_exists(key)]
