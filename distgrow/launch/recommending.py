"""Recommendations to a file: in this process, or sharded over workers."""

import uuid
from pathlib import Path
from typing import Any

from distgrow import files
from distgrow.catalog.home import ROOM, host_bytes, row_bytes
from distgrow.config import chosen
from distgrow.launch.connection import cluster_address
from distgrow.launch.job import Workers
from distgrow.launch.launcher import launched
from distgrow.recommendation.model import Model, given_ids, read_history, request_for
from distgrow.recommendation.writer import check_name, write
from distgrow.run.folder import Run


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
    size = row_bytes(chosen(run.settings.model.dim), chosen(run.settings.table.format)) * len(run.data.items)
    if workers is None and address is None and (size < ROOM * host_bytes() or cluster_address(None) is None):
        return write(Model(run, None, reranker).stream(**request), out)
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
        with launched(
            run, workers, "cpu" if run.settings.train.device == "cpu" else "auto", address
        ) as launch:
            rows: int = launch(
                "distgrow.recommendation.batch:recommend",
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
