"""A trained reranker: on logged lists, and as the second stage of a recommender."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distgrow.caller_state import PickledWhole, entry_point
from distgrow.data.arrays import offsets_of, owners, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.sources import Log
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.rerank import metrics, ordering
from distgrow.rerank.first_stage import FirstStage
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.list_history import ListHistory
from distgrow.rerank.lists import CodedIds, Lists
from distgrow.rerank.model import DCDRModel
from distgrow.rerank.reading import read_history, read_lists
from distgrow.rerank.storage import StoredLists
from distgrow.storage.run_folder import RERANKER, RunFolder
from distgrow.training import checkpoint

_SCORED = 1 << 16  # candidates at a time


def stage_scores(stage: FirstStage, lists: Lists) -> np.ndarray:
    """The first stage's score of each candidate, from what its list's user did before the list."""
    known, most = stage.items.find(lists.item.ids)[lists.item.code], stage.run.settings.model.history
    earlier, scores = lists.earlier, np.empty(len(known), np.float32)
    if earlier:
        as_event, as_item = earlier.index.find(lists.item.ids), np.append(stage.items.find(earlier.ids), -1)
    for some in runs_within(lists.size, _SCORED):
        rows = lists.padded_rows(some)
        events = np.empty((len(rows), 0), np.int64)
        if earlier:
            events = as_item[
                earlier.take(np.arange(some.start, some.stop)).latest(most, as_event[lists.item.code[rows]])[
                    :, ::-1
                ]
            ]
        scores[rows] = stage.scores(
            Histories.packed(events[events >= 0].astype(np.int32), (events >= 0).sum(1)), known[rows]
        )
    return scores


class Reranker(PickledWhole):
    """What `distgrow.load` returns for a reranker's run."""

    def __init__(self, run: RunFolder, open_stage: Callable[[RunFolder], FirstStage]) -> None:
        run.expect(RERANKER)
        self.run, self._stored = run, StoredLists(run.data_folder, run.private)
        self.network = DCDRModel(run.settings, self._stored.vocabulary.tree(1), Communicator())
        self.step = checkpoint.load(run, checkpoint.delivered_steps(run), self.network)
        self.validation = checkpoint.read_state(run).best
        self.used = bool(self.validation) and ordering.beats_start(self.validation)
        self.candidates = int(self._stored.facts["candidates"])  # of a recommender's best, that it looks at
        self._history = self._stored.history
        self._stage = open_stage(self._stored.stage) if self._stored.stage else None

    def _inputs(self, lists: Lists) -> Inputs:
        if self._stage:
            lists = replace(lists, score=stage_scores(self._stage, lists))
        return Inputs(lists, self._stored.vocabulary, self.run.settings)

    def _read(self, source: Log, history: Log, feedback: bool, reading: dict[str, Any]) -> Lists:
        table = read_lists(source, feedback, **reading)
        events = self._history if history is None else read_history(history, reading)
        if history is None and events and "user" not in table.column_names:
            logger.warning("The lists have no user column, so the users' histories cannot be read.")
            events = None
        return Lists.of(table, events, self.run.settings.rerank.positive)

    def warn_if_unused(self) -> None:
        if not self.used:
            logger.warning(
                "The reranker did not beat the starting order on validation, so that order is kept."
            )

    @entry_point
    def apply(self, lists: Log, *, history: Log = None, **reading: Any) -> pa.Table:
        """A table of `list_id, position, item`. `history` replaces the events that training was given."""
        read = self._read(lists, history, False, reading)
        self.warn_if_unused()
        return read.table(
            ordering.reorder(self.network, self._inputs(read)) if self.used else read.shown_rows
        )

    @entry_point
    def evaluate(self, lists: Log, *, history: Log = None, **reading: Any) -> dict[str, Any]:
        """The reranker's own order against the starting one, even where `apply` would not use it."""
        read = self._read(lists, history, True, reading)
        if not (judged := len(metrics.groups(read))):
            raise UserError("No shown item has positive feedback, so no order is better than another.")
        report = ordering.evaluate(self.network, self._inputs(read))
        means = {name: figure["mean"] for name, figure in report["reranked"].items()}
        return {"lists": len(read), "judged": judged, "used": self.used, **means, **report}

    def reorder(
        self,
        users: pa.Array,
        histories: Histories,
        item_ids: pa.Array,
        found: np.ndarray,
        scores: np.ndarray,
        k: int,
    ) -> np.ndarray:
        """Places [users, k] in a recommender's lists, best first. It orders no more than its own length."""
        size, order = (
            (found[:, : self.candidates] >= 0).sum(1),
            np.tile(np.arange(found.shape[1]), (len(found), 1)),
        )
        if not self.used or not len(some := np.flatnonzero(size > 1)):
            return order[:, :k]
        size, shown = size[some], np.minimum(size[some], min(k, self.run.settings.rerank.length))
        if self.run.settings.rerank.operation == "permutation":
            size = shown
        user, place = some[owners(size)], ranges(0 * size, size)
        items, codes = np.unique(found[user, place], return_inverse=True)
        # Only the events that it can read are renumbered, not the whole catalog.
        reach = 4 * max(run.settings.model.history for run in (self.run, self._stored.stage or self.run))
        recent = Histories(
            histories.item, np.maximum(histories.start, histories.stop - reach), histories.stop
        )[some]
        met, events = np.unique(np.append(recent.events(), items), return_inverse=True)
        earlier = ListHistory(
            Histories.packed(events[: -len(items)], recent.lengths),
            item_ids.take(met),
            timed=self._stored.facts["timed"],
        )
        context = {
            "user": CodedIds(
                np.where(users.is_valid().to_numpy(False)[some], some, -1),
                users.fill_null(pa.scalar(0).cast(users.type)),
            )
        }
        lists = Lists(
            pa.array(some),
            offsets_of(size)[:-1],
            size,
            shown,
            CodedIds(codes, item_ids.take(items)),
            None,
            scores[user, place],
            context,
            earlier,
        )
        rows = ordering.reorder(self.network, self._inputs(lists))
        rank = order.astype(np.int64) + found.shape[1]
        rank[user[rows], place[rows]] = lists.positions
        return np.argsort(rank, axis=1)[:, :k]
