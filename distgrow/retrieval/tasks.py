"""The training task of a run of either kind."""

from distgrow.distributed.communicator import Communicator
from distgrow.rerank.task import RerankTask
from distgrow.retrieval.run import Run
from distgrow.retrieval.task import RetrievalTask
from distgrow.storage.run_folder import RERANKER
from distgrow.training import loop
from distgrow.training.context import WorkerContext
from distgrow.training.task import Task


def task_of(run: Run) -> Task:
    if run.kind == RERANKER:
        return RerankTask.of(run)
    return RetrievalTask(run)


def train(run: Run, comm: Communicator, context: WorkerContext) -> loop.TrainResult:
    """What each worker of a training job runs."""
    return loop.train(run, comm, task_of(run), context)
