"""Recommendations to a file: in this process, or sharded over workers."""

import uuid
from pathlib import Path

from distgrow.distributed.communicator import Communicator
from distgrow.embedding.placement import ROOM, row_bytes
from distgrow.host_memory import host_bytes
from distgrow.launch.driver_client import cluster_address
from distgrow.launch.worker_group import worker_group
from distgrow.options.commands import Workers
from distgrow.retrieval import batch_recommend
from distgrow.retrieval.request import Request
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.storage.files import Location


def inference_device(run: Run) -> str:
    """A run that was told to train on CPUs stays on them. Any other takes GPUs if there are some."""
    return "cpu" if run.settings.train.device == "cpu" else "auto"


def recommend_to(
    out: Location, request: Request, run: Run, reranker_run: Run | None, workers: Workers, address: str | None
) -> int:
    """Write the request's lists to `out`, and return the number of rows."""
    reranker_folder = None if reranker_run is None else reranker_run.path
    if workers is None and address is None and not _needs_cluster(run):
        return batch_recommend.recommend(run, Communicator(), out, request, reranker_folder)

    def write_on_workers(target: Location) -> int:
        with worker_group(run, workers, inference_device(run), address) as on_workers:
            rows: int = on_workers(
                batch_recommend.recommend, out=target, request=request, reranker_folder=reranker_folder
            )
        return rows

    if not isinstance(out, Path) or cluster_address(address) is None:
        return write_on_workers(files.absolute(out))
    # A cluster's nodes may not reach this machine's disk, but they do reach the run's folder.
    draft = run.path / f".{uuid.uuid4().hex}-{out.name}"
    try:
        rows = write_on_workers(draft)
        files.copy(draft, out)
    finally:
        files.remove(draft)
    return rows


def _needs_cluster(run: Run) -> bool:
    """Whether this is a Ray job whose machine cannot hold the item table."""
    table_bytes = row_bytes(run.settings.model.dim, run.settings.table.format) * len(run.data.items)
    return table_bytes >= ROOM * host_bytes() and cluster_address(None) is not None
