"""Visits, and held-out ones as questions.

A visit is a user's events at one time if ties are baskets, and otherwise a single event.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from distgrow.data.arrays import containing, offsets_of, ranges
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

_DRAWS_PER_QUESTION = 12


def visit_bounds(histories: Histories, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the visit of each of the `events` starts and stops. Each lies in the history at its place."""
    if not histories.schema.baskets:
        return events, events + 1
    from distgrow.data.equal_times import find_equal_times  # it needs Numba, which a GPU otherwise may not

    start = np.empty(events.shape, np.int64)
    stop = np.empty(events.shape, np.int64)
    places = [np.ravel(each).astype(np.int64) for each in (histories.start, histories.stop, events)]
    find_equal_times(histories.time, *places, start.ravel(), stop.ravel())
    return start, stop


@dataclass(frozen=True)
class Questions:
    """Held-out visits, each with all that its user did strictly before it."""

    histories: Histories
    answers: Histories  # each visit's distinct items
    user: np.ndarray  # [questions]

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, which: slice | np.ndarray) -> Questions:
        return Questions(self.histories[which], self.answers[which], self.user[which])

    @property
    def seconds(self) -> np.ndarray:
        """[questions] when each visit was, if the log has a clock. No model is told."""
        return self.histories.seconds(self.histories.stop)


def visit_starts(data: Prepared, events: np.ndarray) -> np.ndarray:
    """The first event of the visit of each of these events."""
    return visit_bounds(data.whole_histories()[containing(data.offsets, events)], events)[0]


def distinct_items(items: np.ndarray, question: np.ndarray, questions: int) -> Histories:
    """Each question's answers, given some events' `items` and the question that each belongs to."""
    keys = np.unique((question.astype(np.int64) << 32) | items)
    return Histories.packed(
        (keys & 0xFFFFFFFF).astype(np.int32), np.bincount(keys >> 32, minlength=questions)
    )


def questions_of(data: Prepared, events: np.ndarray) -> Questions:
    """A question for each visit that some of these events belong to, in the log's order."""
    starts, question = np.unique(visit_starts(data, events), return_inverse=True)
    answers = distinct_items(data.item[events], question, len(starts))
    user = containing(data.offsets, starts)
    return Questions(replace(data.whole_histories()[user], stop=starts), answers, user)


def sampled_questions(data: Prepared, training: Histories, most: int, seed: int) -> Questions:
    """Up to `most` of the training visits that have an event to predict and an event before them."""
    rng = np.random.default_rng(seed)
    offsets = offsets_of(training.lengths)
    drawn = np.sort(rng.choice(offsets[-1], min(offsets[-1], _DRAWS_PER_QUESTION * most), replace=False))
    history = containing(offsets, drawn)
    events = training.start[history] + drawn - offsets[history]
    start, stop = visit_bounds(training[history], events)
    # Only a visit's first event stands for it, so that large baskets are no likelier than small ones.
    is_drawn = (events == start) & (start > training.start[history])
    events = ranges(start[is_drawn], (stop - start)[is_drawn])
    questions = questions_of(data, data.targets_among(events))
    return questions[rng.permutation(len(questions))[:most]]
