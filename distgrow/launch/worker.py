"""What a Ray Train worker does: join the others, then call the job's function."""

import os
import pkgutil
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from distgrow.errors import Diverged
from distgrow.launch.job import Job


def work(job: Job) -> dict[str, Any]:
    if job.address is None and job.home is not None:
        os.environ["HOME"] = job.home
    os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = str(job.threads)
    # Only workers pay for importing torch: the driver and Ray's controller import this module too.
    import torch
    import torch.distributed as dist

    from distgrow.catalog.team import Team
    from distgrow.run.folder import Run

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    device = torch.device("cpu")
    if job.device == "cuda":
        device = torch.device(
            "cuda", os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))
        )
        torch.cuda.set_device(device)
    store: dist.Store
    if job.address is None:  # a TCPStore would listen on every interface
        store = dist.FileStore(os.path.join(job.scratch, "store"), size)
    elif rank == 0:
        host = ray.util.get_node_ip_address()
        store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((host, store.port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, size)
    dist.init_process_group(
        "nccl" if job.device == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    team, run = Team.joined(device, Path(job.scratch) if job.address is None else None), Run(Path(job.run))
    if team.sum(torch.tensor([not run.manifest.exists()], dtype=torch.int64)):
        return {"mistake": f"Not every node sees {job.run}. Put the run on storage that all nodes share."}
    try:
        return {"result": pkgutil.resolve_name(job.function)(run, team)}
    except Diverged as error:
        return {"mistake": str(error)}
