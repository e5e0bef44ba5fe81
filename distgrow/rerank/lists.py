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

VALIDATION_SHARE, VALIDATION_LISTS = 0.15, 5000  # the smaller of the two is held out


class CodedIds(NamedTuple):
    code: np.ndarray  # a place in `ids`, or −1 for a blank
    ids: pa.Array


@dataclass(frozen=True)
class Lists:
    """List n's candidates are the rows `start[n] : start[n] + size[n]`. Subsets share the rows."""

    id: pa.Array  # [lists], in order of time, or else of their first rows
    start: np.ndarray  # [lists]
    size: np.ndarray  # [lists] l_s
    shown: np.ndarray  # [lists] l_o
    item: CodedIds  # [rows]
    positive: np.ndarray | None  # [rows]; never true of a candidate that was not shown
    score: np.ndarray | None  # [rows]
    context: dict[str, CodedIds]  # [lists], under `user` and `query`
    earlier: ListHistory | None
    source: np.ndarray | None = None  # [rows] in the table that they were read from

    @staticmethod
    def of(table: pa.Table, history: Prepared | None = None, positive: float | None = None) -> Lists:
        """From `list`, `position` and `item`, and any of `feedback`, `user`, `query`, `score` and `time`.

        `positive` is the least feedback that counts as such; by default, any above 0 does.
        """
        columns = table.column_names
        for name in ("list", "position", "item", *(["user"] if history else [])):
            if name not in columns:
                raise UserError(f"The lists have no {name} column. They have: {', '.join(columns)}.")
        if not len(table):
            raise UserError("There are no lists.")
        owner, item = (CodedIds(*ids.encode(table[role], role)) for role in ("list", "item"))
        if owner.code.min() < 0:
            raise UserError(f"Row {owner.code.argmin() + 1:,} of the lists has no list id.")

        def refuse(wrong: np.ndarray, problem: str) -> None:
            if wrong.any():
                raise UserError(f"List {owner.ids[owner.code[wrong.argmax()]]} {problem}.")

        refuse(item.code < 0, "has a row with no item")
        refuse(_repeated(owner.code, item.code), "has the same item twice")
        position = numbers(table["position"], "position")
        shown = ~np.isnan(position)
        refuse(_repeated(owner.code, position), "has two items at the same position")
        refuse(np.bincount(owner.code, shown)[owner.code] == 0, "has no item with a position")
        score = numbers(table["score"], "score") if "score" in columns else None
        if score is not None:
            refuse(~np.isfinite(score), "has a blank or infinite score")
        liked = None
        if "feedback" in columns:
            feedback = numbers(table["feedback"], "feedback")
            refuse(shown & np.isnan(feedback), "has a shown item with blank feedback")
            liked = shown & (feedback > 0 if positive is None else feedback >= positive)

        first, time = np.unique(owner.code, return_index=True)[1], None
        context = {
            role: CodedIds(*ids.encode(table[role], role)) for role in ("user", "query") if role in columns
        }
        for role, named in context.items():
            refuse(named.code != named.code[first][owner.code], f"has more than one {role}")
        leading = np.sort(first)
        if "time" in columns:
            time = times.parse(table["time"])
            refuse(time.is_null().to_numpy(), "has a row with no time")
            by_time = pc.sort_indices(time).to_numpy().astype(np.int64)
            leading = by_time[np.sort(np.unique(owner.code[by_time], return_index=True)[1])]
        number = np.argsort(owner.code[leading])[owner.code]
        # The file's order of the candidates that were not shown is not trusted: it may follow the labels.
        order = np.lexsort([item.code, *([] if score is None else [-score]), position, number])
        context = {role: CodedIds(named.code[leading], named.ids) for role, named in context.items()}
        size, when = np.bincount(number), None if time is None else time.take(leading)
        return Lists(
            id=owner.ids.take(owner.code[leading]),
            start=offsets_of(size)[:-1],
            size=size,
            shown=np.bincount(number[shown]),
            item=CodedIds(item.code[order], item.ids),
            positive=None if liked is None else liked[order],
            score=None if score is None else score[order],
            context=context,
            earlier=ListHistory.of(history, *context["user"], when) if history else None,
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
            context={role: CodedIds(named.code[which], named.ids) for role, named in self.context.items()},
            earlier=self.earlier and self.earlier.take(which),
        )

    @property
    def labels(self) -> np.ndarray:
        if self.positive is None:
            raise UserError("The lists have no feedback column, such as `clicked`.")
        return self.positive

    @property
    def shown_rows(self) -> np.ndarray:
        """The starting order, as an *order*: the rows to show, one list after the other."""
        return ranges(self.start, self.shown)

    @property
    def positions(self) -> np.ndarray:
        """The position, from 0, of each entry of an order."""
        return ranges(0 * self.start, self.shown)

    def padded_rows(self, which: np.ndarray | slice) -> np.ndarray:
        """[lists, candidates] the rows of some lists; padding repeats the last."""
        size = self.size[which]
        return self.start[which, None] + np.minimum(np.arange(size.max()), size[:, None] - 1)

    def split(self, how: str, seed: int) -> tuple[Lists, Lists]:
        """Lists to train on and to validate with: `random` ones, or the `last`."""
        if len(self) < 2:
            raise UserError("Training needs at least two lists, since some are held out to validate.")
        labels = self.labels[self.shown_rows]
        if not labels.any():
            raise UserError("No shown item has positive feedback, so there is nothing to learn from.")
        if labels.all():
            raise UserError("All feedback is positive. Set rerank.positive to the least that should count.")
        held = int(np.clip(VALIDATION_SHARE * len(self), 1, VALIDATION_LISTS))
        order = (
            np.random.default_rng(seed).permutation(len(self)) if how == "random" else np.arange(len(self))
        )
        return self[np.sort(order[:-held])], self[np.sort(order[-held:])]

    def table(self, order: np.ndarray) -> pa.Table:
        """An order in the user's own ids, with positions from 1."""
        items = self.item.ids.take(self.item.code[order])
        return pa.table(
            {"list_id": self.id.take(owners(self.shown)), "position": self.positions + 1, "item": items}
        )


def _repeated(owner: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[rows] whether an earlier row of the same list has this value. NaN repeats nothing."""
    order, result = np.lexsort([values, owner]), np.zeros(len(owner), bool)
    result[order[1:]] = (np.diff(owner[order]) == 0) & (np.diff(values[order]) == 0)
    return result
