"""The training task of a run of either kind."""

from distgrow.distributed.communicator import Communicator
from distgrow.rerank.task import RerankTask
from distgrow.retrieval import catching_up
from distgrow.retrieval.run import Run
from distgrow.retrieval.task import RetrievalTask
from distgrow.storage.run_folder import RERANKER
from distgrow.training import loop
from distgrow.training.context import WorkerContext
from distgrow.training.task import ScoredTask


def task_of(run: Run) -> ScoredTask:
    if run.kind == RERANKER:
        return RerankTask.of(run)
    return RetrievalTask(run)


def train(run: Run, comm: Communicator, context: WorkerContext) -> loop.TrainResult:
    """What each worker of a training job runs."""
    result = loop.train(run, comm, task_of(run), context)
    if result["finished"] and comm.run_on_rank0(lambda: catching_up.lacks_catch_up(run)):
        result["finished"] = catching_up.catch_up(run, comm, context)
    return result


def finished_result(run: Run) -> loop.TrainResult | None:
    """The result of a run that has nothing left to do or to repair, and None for any other."""
    result = loop.finished_result(run, task_of(run))
    return None if result is None or catching_up.lacks_catch_up(run) else result
