"""Train a reranker, or a control that is built like one, in the package's own loop."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distgrow.catalog.team import Team
from distgrow.config import Settings
from distgrow.rerank import ordering
from distgrow.rerank.defaults import choose
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.lists import Lists
from distgrow.rerank.network import Reranker
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.run import checkpoint
from distgrow.run.folder import RERANKER, Run
from distgrow.training import loop
from distgrow.training.defaults import filled
from distgrow.training.reranking import ListCourse


@dataclass(frozen=True)
class Fitted:
    network: Reranker
    vocabulary: Vocabulary
    validation: dict[str, float]

    def inputs(self, lists: Lists) -> Inputs:
        return Inputs(lists, self.vocabulary, self.network.settings)

    def reorder(self, lists: Lists, arrange: Callable | None = None) -> np.ndarray:
        return ordering.reorder(self.network, self.inputs(lists), arrange)


def fit(lists: Lists, settings: Settings, kind=Reranker, watched=ordering.WATCHED) -> Fitted:
    """Keeps the weights that the `watched` validation figure scores highest."""

    class Course(ListCourse):
        def network(self, team: Team) -> Reranker:
            return kind(self.settings, self.vocabulary.tree(len(self.training)), team)

    training, held_out = lists.split(settings.rerank.split, settings.seed)
    course = Course(
        filled(settings, choose(settings, training)),
        training,
        held_out,
        Vocabulary.of(training),
        None,
        watched,
    )
    with tempfile.TemporaryDirectory() as folder:
        run, network = Run(Path(folder)), course.network(Team())
        run.record(course.settings, "", RERANKER)
        state = loop.train(run, Team(), course)
        checkpoint.load(run, [state["best_step"]], network)
    return Fitted(network, course.vocabulary, state["best"] | {"step": state["best_step"]})
