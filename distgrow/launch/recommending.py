"""Recommendations to a file: in this process, or sharded over workers."""

import uuid
from pathlib import Path
from typing import Any

from distgrow.embedding.placement import ROOM, row_bytes
from distgrow.host_memory import host_bytes
from distgrow.launch.driver_client import cluster_address
from distgrow.launch.job import Workers
from distgrow.launch.worker_group import worker_group
from distgrow.retrieval import batch_recommend
from distgrow.retrieval.recommender import Recommender, given_ids, read_history, request_for
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.storage.table_writer import check_name, write


def recommend_to(
    run: Run,
    out: files.Location,
    request: dict[str, Any],
    reranker: Run | None,
    workers: Workers,
    address: str | None,
) -> int:
    """Returns the number of rows. Inside a Ray job, a table that this machine cannot hold is sharded."""
    check_name(out)
    size = row_bytes(run.settings.model.dim, run.settings.table.format) * len(run.data.items)
    if workers is None and address is None and (size < ROOM * host_bytes() or cluster_address(None) is None):
        return write(Recommender(run, None, reranker).stream(**request), out)
    # The request's files, and a local output, may be on this machine alone.
    reading = {
        key: value for key, value in request.items() if key.endswith(("_column", "_format", "separator"))
    }
    asked = request_for(run, request.get("history"), reading)
    request = request | {"history": None if asked.log is None else read_history(asked)}
    for key, role in (("users", "user"), ("items", "item"), ("exclude", "item")):
        if request.get(key) is not None:
            request[key] = given_ids(request[key], role, asked)
    relayed = isinstance(out, Path) and cluster_address(address) is not None
    target = run.path / f".{uuid.uuid4().hex}-{out.name}" if relayed else files.absolute(out)
    try:
        with worker_group(
            run, workers, "cpu" if run.settings.train.device == "cpu" else "auto", address
        ) as launch:
            rows: int = launch(
                batch_recommend.recommend,
                out=target,
                request=request,
                reranker=reranker and reranker.path,
            )
        if relayed:
            files.copy(target, out)
        return rows
    finally:
        if relayed:
            files.remove(target)
