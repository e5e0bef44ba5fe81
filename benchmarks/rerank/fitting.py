"""Train a reranker, or a control that is built like one, in the package's own loop."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distgrow.config import Settings, filled
from distgrow.distributed.communicator import Communicator
from distgrow.rerank import ordering
from distgrow.rerank.defaults import choose
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel
from distgrow.rerank.task import RerankTask
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.storage.run_folder import RERANKER, RunFolder
from distgrow.training import checkpoint, loop
from distgrow.training.context import WorkerContext


@dataclass(frozen=True)
class Fitted:
    """A trained reranker or control, with its figures on the validation lists."""

    network: DCDRModel
    vocabulary: Vocabulary
    validation: dict[str, float]

    def inputs(self, lists: Lists) -> Inputs:
        return Inputs(lists, self.vocabulary, self.network.settings)

    def reorder(self, lists: Lists, arrange: Callable | None = None) -> np.ndarray:
        return ordering.reorder(self.network, self.inputs(lists), arrange)


def fit(
    lists: Lists, settings: Settings, kind: type[DCDRModel] = DCDRModel, watched: str = ordering.WATCHED
) -> Fitted:
    """Train a model of the class `kind`, and keep the weights with the best `watched` validation figure."""

    class Task(RerankTask):
        """The reranker's task, with another class of model."""

        def network(self, comm: Communicator) -> DCDRModel:
            return kind(self.settings, self.vocabulary.tree(len(self.training)), comm)

    training, held_out = lists.split(settings.rerank.split, settings.seed)
    resolved = filled(settings, choose(settings, training))
    task = Task(resolved, training, held_out, Vocabulary.of(training), watched=watched)
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        network = task.network(Communicator())
        run.record(task.settings, "", RERANKER)
        state = loop.train(run, Communicator(), task, WorkerContext())
        checkpoint.load(run, [state["best_step"]], network)
    return Fitted(network, task.vocabulary, state["best"] | {"step": state["best_step"]})
