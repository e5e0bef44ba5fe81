"""A log of later events, joined with a run's own: which of them may be scored, and the questions on those."""

from dataclasses import dataclass, replace

import numpy as np

from distgrow.data import compatibility, describing, filters, preparing
from distgrow.data.account import announce
from distgrow.data.arrays import containing, ranges
from distgrow.data.executor import Executor
from distgrow.data.ids import IdIndex
from distgrow.data.joining import joined
from distgrow.data.prepared import Prepared
from distgrow.data.request import Filters, ReadRequest
from distgrow.data.split import thinned
from distgrow.data.subsets import subset
from distgrow.data.visits import Questions, distinct_items, questions_of, visit_bounds
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.retrieval.evaluation.overlap import without_overlap
from distgrow.retrieval.run import Run
from distgrow.storage.migrations.prepared import keeps_duplicates

_ROUNDING_SECONDS = 1e-6  # one moment, written in two units, may differ by this much


@dataclass(frozen=True)
class LaterEvents:
    """The whole histories of the users who have later events to predict."""

    data: Prepared
    first_later: np.ndarray  # [users] each one's first event that no model has learned
    history_only: int  # how many of the log's events a model has learned, or are not later than those

    def targets(self) -> np.ndarray:
        """The later events of a type to predict."""
        data = self.data
        return data.targets_among(ranges(self.first_later, data.offsets[1:] - self.first_later))

    def visit_targets(self) -> np.ndarray:
        """Those that are asked about visit by visit. As in a split, a huge user's are thinned out."""
        return thinned(self.data, self.targets())

    def period_questions(self) -> Questions:
        """One for each user: the history before the later events, and all their distinct items."""
        data = self.data
        targets = self.targets()
        answers = distinct_items(data.item[targets], containing(data.offsets, targets), len(data.users))
        histories = data.histories(data.offsets[:-1], self.first_later)
        return Questions(histories, answers, np.arange(len(data.users)))

    def in_codes_of(self, run: Run) -> tuple[list[Questions], int]:
        """The questions of each visit and of the period, as the run reads them, and the number of item codes.

        Items that its catalog lacks get the codes after the catalog's.
        """
        codes = IdIndex(run.data.item_ids).find(self.data.item_ids).astype(np.int32)
        unknown = np.flatnonzero(codes < 0)
        codes[unknown] = len(run.data.items) + np.arange(len(unknown))
        item = codes[self.data.item]
        types = None if run.data.type is None else self.data.type
        schema = replace(run.data.schema, seconds_per_tick=self.data.schema.seconds_per_tick)

        def recoded(questions: Questions) -> Questions:
            histories = replace(questions.histories, item=item, type=types, schema=schema)
            answers = replace(questions.answers, item=codes[questions.answers.item])
            return Questions(histories, answers, questions.user)

        question_sets = [questions_of(self.data, self.visit_targets()), self.period_questions()]
        return [recoded(questions) for questions in question_sets], len(run.data.items) + len(unknown)


def read_later_events(run: Run, request: ReadRequest, other: Run | None = None) -> LaterEvents:
    """Read a log as the run's was. What the run or the `other` has learned becomes history."""
    executor = Executor()
    log, asked = _read_like(run, request, executor)
    both = _joined_with(run, log, executor)
    history_only = len(log.item) - _new_events(both)
    both = filters.apply(both, asked, executor.folder)

    later = _later_lengths(run, both)
    if other is not None and later.any():
        later = _later_for_both(other, both, later, executor)
    history_only += _new_events(both) - int(later.sum())
    whose = "the model" if other is None else "one of the models"
    if not later.any():
        raise UserError(
            f"The log has nothing to score: of its {len(log.item):,} events, {history_only:,} have been "
            f"learned by {whose} or are not later than those, and the run's filters keep no other. "
            "Give --test the events that came after training."
        )
    if history_only:
        logger.warning(
            f"{history_only:,} of the log's {len(log.item):,} events are in a run already, or are not later "
            f"than what {whose} has learned. They are history only, and are not scored."
        )
    return _of_asked_users(LaterEvents(both, both.offsets[1:] - later, history_only), run)


def _read_like(run: Run, request: ReadRequest, executor: Executor) -> tuple[Prepared, Filters]:
    """The log after the filters that judge single rows, and the filters that need the run's events too."""
    stored = run.data
    if stored.notes["unknown_filters"]:
        logger.warning("The run does not record all of its log's filters. Give a log that has passed them.")
    request = preparing.following(stored, request)
    asked = request.filters
    log = preparing.filtered(
        preparing.read(request, executor, keeps_duplicates(run.path)), asked.by_row(), executor
    )
    announce(log)
    if stored.schema.target_types and log.type is None:
        raise UserError("The run predicts some event types only. Name their column with --event-column.")
    return log, asked


def _joined_with(run: Run, log: Prepared, executor: Executor) -> Prepared:
    """The run's events and the log's, each once, with the run's schema. The column `new` marks the log's."""
    compatibility.check_times(run.data, log)
    compatibility.check_ids(run.data, log)
    both = joined(run.data, log, executor)
    if not both.has_times:
        both = without_overlap(both, executor.folder)
    schema = run.data.schema
    if schema.has_clock:  # the log's times may be finer than the run's
        schema = replace(
            schema, seconds_per_tick=describing.seconds_per_tick(both) or schema.seconds_per_tick
        )
    return describing.with_sorted_baskets(replace(both, schema=schema), executor.folder)


def _new_events(both: Prepared) -> int:
    assert both.new is not None
    return int(np.count_nonzero(both.new))


def _later_lengths(run: Run, both: Prepared) -> np.ndarray:
    """[users]: the events in visits after the user's stored ones, and after all that the run has learned."""
    assert both.new is not None
    histories = both.whole_histories()
    events = np.flatnonzero(both.new)
    learned_until = run.delivered.learned_until
    if learned_until is not None:
        events = events[histories.seconds(events) > learned_until + _ROUNDING_SECONDS]

    # An event is later if all of its user's that follow it are candidates too.
    user = containing(both.offsets, events)
    following_candidates = np.searchsorted(user, user, side="right") - np.arange(len(events))
    events = events[histories.stop[user] - events == following_candidates]
    first_later = histories.stop - np.bincount(containing(both.offsets, events), minlength=len(histories))

    users = np.flatnonzero(first_later < histories.stop)
    visit_start, visit_stop = visit_bounds(histories[users], first_later[users])
    first_later[users] = np.where(visit_start < first_later[users], visit_stop, visit_start)
    return histories.stop - first_later


def _later_for_both(other: Run, both: Prepared, later: np.ndarray, executor: Executor) -> np.ndarray:
    """[users]: how many of each one's `later` events are later for the `other` run too."""
    is_later = np.zeros(len(both.item), bool)
    is_later[ranges(both.offsets[1:] - later, later)] = True
    log = subset(both, is_later, executor.folder)
    with_other = _joined_with(other, log, executor)
    users = IdIndex(with_other.user_ids).find(log.user_ids)
    lengths = np.zeros_like(later)
    lengths[later > 0] = _later_lengths(other, with_other)[users]
    return lengths


def _of_asked_users(events: LaterEvents, run: Run) -> LaterEvents:
    """Without the users who have nothing to predict, so that little has to travel to the workers."""
    data = events.data
    is_asked = np.zeros(len(data.users), bool)
    is_asked[containing(data.offsets, events.targets())] = True
    if not is_asked.any():
        raise UserError(
            f"None of the log's later events has a type to predict: {run.settings.data.target_types}."
        )
    later = (data.offsets[1:] - events.first_later)[is_asked]
    data = subset(replace(data, rare=None), np.repeat(is_asked, np.diff(data.offsets)), None)
    return LaterEvents(data, data.offsets[1:] - later, events.history_only)
