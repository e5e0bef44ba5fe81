"""Write recommendations to a file, from a model that may be sharded over workers."""

from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.pipeline import Pipeline
from distgrow.retrieval.request import Request
from distgrow.retrieval.run import Run
from distgrow.storage.files import Location
from distgrow.storage.table_writer import write


def recommend(
    run: Run, comm: Communicator, out: Location, request: Request, reranker_folder: Location | None
) -> int:
    """Every worker searches its shard for every user. Rank 0 writes, and returns the number of rows."""
    reranker_run = None if reranker_folder is None else Run(reranker_folder)
    answers = Pipeline(run, reranker_run, comm).answer(request)
    rows = 0
    if comm.rank == 0:
        rows = write((lists.table() for lists in answers), out)
    else:
        for _ in answers:  # each search needs every worker
            pass
    comm.barrier()
    return rows
