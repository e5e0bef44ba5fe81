"""Write recommendations from a model that is sharded over workers."""

from typing import Any

from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.recommender import Recommender
from distgrow.retrieval.run import Run
from distgrow.storage.files import Location
from distgrow.storage.table_writer import write


def recommend(
    run: Run, comm: Communicator, out: Location, request: dict[str, Any], reranker: Location | None
) -> int:
    """Every worker searches its shard for every user. The first writes, and returns the number of rows."""
    tables = Recommender(run, comm, Run(reranker) if reranker else None).stream(**request)
    rows = sum(map(len, tables)) if comm.rank else write(tables, out)
    comm.barrier()
    return rows
