"""Logged lists: each one's candidates in their starting order, the shown ones first."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import ids, times
from distgrow.data.arrays import offsets_of, owners, ranges
from distgrow.data.numeric import numbers
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError
from distgrow.rerank.list_history import ListHistory

CONTEXT_ROLES = ("user", "query")  # the columns that have one id for a whole list
VALIDATION_SHARE = 0.15
MOST_VALIDATION_LISTS = 5000


class CodedIds(NamedTuple):
    """A dictionary-encoded column of ids."""

    code: np.ndarray  # a place in `ids`, or −1 for a blank
    ids: pa.Array

    def take(self, which: np.ndarray) -> CodedIds:
        return CodedIds(self.code[which], self.ids)


@dataclass(frozen=True)
class Lists:
    """A set of lists, with a row for each candidate. Subsets share the rows.

    List n's candidates are the rows `start[n] : start[n] + size[n]`. An *order* is an array of the rows to
    show: `shown[n]` of them for each list, one list after the other.
    """

    id: pa.Array  # [lists], in order of time, or else of their first rows
    start: np.ndarray  # [lists]
    size: np.ndarray  # [lists] how many candidates each has: the paper's l_s
    shown: np.ndarray  # [lists] how many it shows: l_o
    item: CodedIds  # [rows]
    positive: np.ndarray | None  # [rows]; never true of a candidate that was not shown
    score: np.ndarray | None  # [rows] from the first stage
    context: dict[str, CodedIds]  # [lists], for those of `CONTEXT_ROLES` that are given
    earlier: ListHistory | None
    source: np.ndarray | None = None  # [rows] the row of the table that each was read from

    @staticmethod
    def of(table: pa.Table, history: Prepared | None = None, positive: float | None = None) -> Lists:
        """From `list`, `position` and `item`, and any of `feedback`, `user`, `query`, `score` and `time`.

        `positive` is the least feedback that counts as such; by default, any above 0 does.
        """
        rows = _CheckedRows(table, positive, needs_user=history is not None)
        leading = rows.leading_rows()
        list_number = np.argsort(rows.list_id.code[leading])[rows.list_id.code]
        # The file's order of the candidates that were not shown is not trusted: it may follow the labels.
        tie_breaks = [rows.item.code] if rows.score is None else [rows.item.code, -rows.score]
        order = np.lexsort([*tie_breaks, rows.position, list_number])
        size = np.bincount(list_number)
        context = {role: coded.take(leading) for role, coded in rows.context.items()}
        earlier = None
        if history is not None:
            list_times = None if rows.time is None else rows.time.take(leading)
            earlier = ListHistory.of(history, context["user"].code, context["user"].ids, list_times)
        return Lists(
            id=rows.list_id.ids.take(rows.list_id.code[leading]),
            start=offsets_of(size)[:-1],
            size=size,
            shown=np.bincount(list_number[rows.is_shown]),
            item=rows.item.take(order),
            positive=None if rows.positive is None else rows.positive[order],
            score=None if rows.score is None else rows.score[order],
            context=context,
            earlier=earlier,
            source=order,
        )

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: np.ndarray) -> Lists:
        return replace(
            self,
            id=self.id.take(which),
            start=self.start[which],
            size=self.size[which],
            shown=self.shown[which],
            context={role: coded.take(which) for role, coded in self.context.items()},
            earlier=None if self.earlier is None else self.earlier.take(which),
        )

    @property
    def labels(self) -> np.ndarray:
        """`positive`, for a use that cannot do without it."""
        if self.positive is None:
            raise UserError("The lists have no feedback column, such as `clicked`.")
        return self.positive

    @property
    def shown_rows(self) -> np.ndarray:
        """The starting order."""
        return ranges(self.start, self.shown)

    @property
    def positions(self) -> np.ndarray:
        """The position, from 0, of each entry of an order."""
        return ranges(np.zeros_like(self.start), self.shown)

    def padded_rows(self, which: np.ndarray | slice) -> np.ndarray:
        """[lists, candidates] the rows of some lists; padding repeats the last."""
        size = self.size[which]
        places = np.minimum(np.arange(size.max()), size[:, None] - 1)
        return self.start[which, None] + places

    def split(self, how: str, seed: int) -> tuple[Lists, Lists]:
        """Lists to train on and to validate with: `random` ones, or the `last`."""
        if len(self) < 2:
            raise UserError("Training needs at least two lists, since some are held out to validate.")
        labels = self.labels[self.shown_rows]
        if not labels.any():
            raise UserError("No shown item has positive feedback, so there is nothing to learn from.")
        if labels.all():
            raise UserError("All feedback is positive. Set rerank.positive to the least that should count.")
        held_out = int(np.clip(VALIDATION_SHARE * len(self), 1, MOST_VALIDATION_LISTS))
        lists = np.arange(len(self))
        if how == "random":
            lists = np.random.default_rng(seed).permutation(len(self))
        return self[np.sort(lists[:-held_out])], self[np.sort(lists[-held_out:])]

    def table(self, order: np.ndarray) -> pa.Table:
        """An order in the user's own ids, with positions from 1."""
        list_ids = self.id.take(owners(self.shown))
        item_ids = self.item.ids.take(self.item.code[order])
        return pa.table({"list_id": list_ids, "position": self.positions + 1, "item": item_ids})


class _CheckedRows:
    """The columns of a table of lists, parsed and checked, still in the table's own order of rows."""

    def __init__(self, table: pa.Table, least_positive: float | None, needs_user: bool) -> None:
        _check_columns(table, needs_user)
        self._table = table
        self.list_id = self._coded("list")
        self.item = self._coded("item")
        list_code = self.list_id.code
        if list_code.min() < 0:
            raise UserError(f"Row {list_code.argmin() + 1:,} of the lists has no list id.")
        self._refuse(self.item.code < 0, "has a row with no item")
        self._refuse(_repeated(list_code, self.item.code), "has the same item twice")

        self.position = numbers(table["position"], "position")  # NaN for a candidate that was not shown
        self.is_shown = ~np.isnan(self.position)
        self._refuse(_repeated(list_code, self.position), "has two items at the same position")
        shown_of_list = np.bincount(list_code, self.is_shown)
        self._refuse(shown_of_list[list_code] == 0, "has no item with a position")

        self._first_row_of_list = np.unique(list_code, return_index=True)[1]
        self.score = self._score()
        self.positive = self._positive(least_positive)
        self.context = self._context()
        self.time = self._time()

    def leading_rows(self) -> np.ndarray:
        """[lists] each list's first row, in order of time, or else in the table's order."""
        if self.time is None:
            return np.sort(self._first_row_of_list)
        by_time = pc.sort_indices(self.time).to_numpy().astype(np.int64)
        firsts = np.unique(self.list_id.code[by_time], return_index=True)[1]
        return by_time[np.sort(firsts)]

    def _coded(self, role: str) -> CodedIds:
        return CodedIds(*ids.encode(self._table[role], role))

    def _score(self) -> np.ndarray | None:
        if "score" not in self._table.column_names:
            return None
        score = numbers(self._table["score"], "score")
        self._refuse(~np.isfinite(score), "has a blank or infinite score")
        return score

    def _positive(self, least: float | None) -> np.ndarray | None:
        if "feedback" not in self._table.column_names:
            return None
        feedback = numbers(self._table["feedback"], "feedback")
        self._refuse(self.is_shown & np.isnan(feedback), "has a shown item with blank feedback")
        is_enough = feedback > 0 if least is None else feedback >= least
        return self.is_shown & is_enough

    def _context(self) -> dict[str, CodedIds]:
        context = {role: self._coded(role) for role in CONTEXT_ROLES if role in self._table.column_names}
        first_rows = self._first_row_of_list[self.list_id.code]
        for role, coded in context.items():
            self._refuse(coded.code != coded.code[first_rows], f"has more than one {role}")
        return context

    def _time(self) -> pa.ChunkedArray | None:
        if "time" not in self._table.column_names:
            return None
        time = times.parse(self._table["time"])
        self._refuse(time.is_null().to_numpy(), "has a row with no time")
        return time

    def _refuse(self, is_wrong: np.ndarray, problem: str) -> None:
        """Name the list of the first wrong row, if there is one."""
        if is_wrong.any():
            list_id = self.list_id.ids[self.list_id.code[is_wrong.argmax()]]
            raise UserError(f"List {list_id} {problem}.")


def _check_columns(table: pa.Table, needs_user: bool) -> None:
    needed = ["list", "position", "item"]
    if needs_user:
        needed.append("user")
    for name in needed:
        if name not in table.column_names:
            raise UserError(f"The lists have no {name} column. They have: {', '.join(table.column_names)}.")
    if not len(table):
        raise UserError("There are no lists.")


def _repeated(list_code: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[rows] whether an earlier row of the same list has this value. NaN repeats nothing."""
    order = np.lexsort([values, list_code])
    same_list = np.diff(list_code[order]) == 0
    same_value = np.diff(values[order]) == 0
    result = np.zeros(len(list_code), bool)
    result[order[1:]] = same_list & same_value
    return result
