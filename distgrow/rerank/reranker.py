"""A trained reranker: loading its run, and applying it to logged lists."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from distgrow.caller_state import PickledWhole, entry_point
from distgrow.data.arrays import runs_within
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.options.keywords import declared_keywords
from distgrow.options.reading import ListOptions, Log
from distgrow.rerank import metrics, ordering
from distgrow.rerank.first_stage import FirstStage
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel
from distgrow.rerank.reading import read_history, read_lists
from distgrow.rerank.storage import StoredLists
from distgrow.storage.run_folder import RERANKER, RunFolder
from distgrow.training import checkpoint

_CANDIDATES_PER_CHUNK = 1 << 16


def stage_scores(stage: FirstStage, lists: Lists) -> np.ndarray:
    """[rows] the first stage's score of each candidate, from what its list's user did before the list."""
    candidates = stage.items.find(lists.item.ids)[lists.item.code]  # [rows], in the first stage's numbers
    scores = np.empty(len(candidates), np.float32)
    earlier = lists.earlier
    if earlier is not None:
        # Lists, history and first stage each number the items in their own way. −1 stays −1.
        list_to_history = earlier.index.find(lists.item.ids)
        history_to_stage = np.append(stage.items.find(earlier.ids), -1)
    for chunk in runs_within(lists.size, _CANDIDATES_PER_CHUNK):
        rows = lists.padded_rows(chunk)  # [lists, candidates]
        if earlier is None:
            events = np.empty((len(rows), 0), np.int64)
        else:
            chunk_history = earlier.take(np.arange(chunk.start, chunk.stop))
            own_candidates = list_to_history[lists.item.code[rows]]
            newest_first = chunk_history.latest(stage.run.settings.model.history, own_candidates)
            events = history_to_stage[newest_first[:, ::-1]]
        known = events >= 0  # [lists, events]
        histories = Histories.packed(events[known].astype(np.int32), known.sum(axis=1))
        scores[rows] = stage.scores(histories, candidates[rows])
    return scores


class LoadedReranker:
    """A reranker's weights and stored data, in memory. `Reranker` and `SecondStage` both work through it."""

    def __init__(self, run: RunFolder, open_stage: Callable[[RunFolder], FirstStage]) -> None:
        """`open_stage` loads the recommender that the folder keeps, if that scored the training lists."""
        self.run = run.expect(RERANKER)
        self.stored = StoredLists(run.data_folder, run.private)
        self.network = DCDRModel(run.settings, self.stored.vocabulary.tree(1), Communicator())
        self.step = checkpoint.load(run, checkpoint.delivered_steps(run), self.network)
        self.validation = checkpoint.read_state(run).best
        self.used = bool(self.validation) and ordering.beats_start(self.validation)
        # These are read now, since the folder may be gone by the time that they are needed.
        self.most_candidates = int(self.stored.facts["candidates"])  # of a training list
        self.history = self.stored.history
        self._first_stage = None if self.stored.stage is None else open_stage(self.stored.stage)

    def inputs(self, lists: Lists) -> Inputs:
        if self._first_stage is not None:
            lists = replace(lists, score=stage_scores(self._first_stage, lists))
        return Inputs(lists, self.stored.vocabulary, self.run.settings)

    def order(self, lists: Lists) -> np.ndarray:
        """The rows to show, best first, one list after the other."""
        return ordering.reorder(self.network, self.inputs(lists))

    def warn_if_unused(self) -> None:
        if not self.used:
            logger.warning(
                "The reranker did not beat the starting order on validation, so that order is kept."
            )


class Reranker(PickledWhole):
    """A trained reranker, which orders logged lists. `train_reranker` and `load` return one."""

    def __init__(self, model: LoadedReranker) -> None:
        self._model = model

    @property
    def run(self) -> RunFolder:
        """Its run, which has the folder as `run.path` and the settings as `run.settings`."""
        return self._model.run

    @property
    def step(self) -> int:
        """The training step of its weights."""
        return self._model.step

    @property
    def validation(self) -> dict[str, float]:
        """The validation metrics of its weights."""
        return self._model.validation

    @property
    def used(self) -> bool:
        """Whether it beat the starting order on validation. If not, `apply` keeps that order."""
        return self._model.used

    @declared_keywords
    @entry_point
    def apply(self, lists: Log, **options: Unpack[ListOptions]) -> pa.Table:
        """The lists in the reranker's order, as a table of `list_id, position, item`.

        `history` replaces the events that training was given.
        """
        parsed = self._read(lists, options, feedback=False)
        self._model.warn_if_unused()
        order = self._model.order(parsed) if self.used else parsed.shown_rows
        return parsed.table(order)

    @declared_keywords
    @entry_point
    def evaluate(self, lists: Log, **options: Unpack[ListOptions]) -> dict[str, Any]:
        """Score the reranker's own order against the starting one, even where `apply` would not use it.

        Returns its metrics, such as `ndcg@3`. `start`, `reranked` and `gain` have them with intervals, for
        the starting order, for its own and for the difference.
        """
        parsed = self._read(lists, options, feedback=True)
        judged = len(metrics.groups(parsed))
        if judged == 0:
            raise UserError("No shown item has positive feedback, so no order is better than another.")
        report = ordering.evaluate(self._model.network, self._model.inputs(parsed))
        means = {name: figure["mean"] for name, figure in report["reranked"].items()}
        return {"lists": len(parsed), "judged": judged, "used": self.used, **means, **report}

    def _read(self, lists: Log, options: ListOptions, feedback: bool) -> Lists:
        table = read_lists(lists, feedback, options)
        history = read_history(options)
        if history is None and self._model.history is not None:
            if "user" in table.column_names:
                history = self._model.history
            else:
                logger.warning("The lists have no user column, so the users' histories cannot be read.")
        return Lists.of(table, history, self.run.settings.rerank.positive)
