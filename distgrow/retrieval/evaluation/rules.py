"""The baselines that stand beside a run. Those that have a time scale choose it on validation questions."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from distgrow.data import recent
from distgrow.data.histories import Histories
from distgrow.data.visits import Questions
from distgrow.retrieval.evaluation import baselines, metrics, own_items
from distgrow.retrieval.evaluation.metrics import Ranking
from distgrow.retrieval.evaluation.spans import Span, round_spans, span_of
from distgrow.retrieval.run import Run

_MOST_QUESTIONS = 4000  # that choose a time scale
_FEWEST_QUESTIONS = 200
# The shortest and the longest that are tried, as multiples of the held-out period.
_WINDOWS = (1 / 150, 4)
_HALF_LIVES = (1 / 150, 20)
_HALF_LIVES_IN_VISITS = (2, 10, 50, 250)
_SHARE_WITHOUT_CUT = 0.1  # of the log's span, which stands for the held-out period


class TrainingEvents:
    """The events that a run's model has learned, which are all that a rule may count."""

    def __init__(self, run: Run, codes: int) -> None:
        """Item codes are below `codes`. Those beyond the run's catalog are items that it has never met."""
        self.run = run
        self.histories = run.split.training(run.data)
        self.counts = recent.item_counts(self.histories, codes)  # [codes]

    def trending(self, window: Span | None, asked: Histories) -> Ranking:
        """By events in the `window` that ends with the training events, and then by those of all time."""
        scores = self.counts / (self.counts.max() + 1)
        until = self.run.learned_until
        if window is not None and until is not None:
            scores += recent.item_counts(self.histories, len(scores), (until - window.seconds, until))
        return baselines.without_ties(baselines.popularity(scores, _most_needed(asked)))


class Rules:
    """The baselines of the model that has learned `training`."""

    def __init__(self, training: TrainingEvents, tested: Run, period: float | None) -> None:
        """`tested` has the validation questions. `period` is how many seconds the rules are then used for."""
        self._training = training
        self._scales = _TimeScales(tested, period)

    def each(self, asked: Histories, has_repeats: bool) -> Iterator[tuple[str, Ranking, dict[str, Any]]]:
        """Each one's name, ranking and choices. One is made only when the one before has been scored."""
        training = self._training
        counts = training.counts
        yield "popularity", baselines.popularity(counts, _most_needed(asked)), {}
        if training.run.settings.data.split == "time":
            lately = recent.recent_counts(training.run.data, training.histories)
            lately = np.pad(lately, (0, len(counts) - len(lately)))
            yield "recent popularity", baselines.popularity(lately, _most_needed(asked)), {}

        window = self._scales.window
        trending = training.trending(window, asked)
        if window is not None:
            yield "trending", trending, {"window": window.name}
        yield "transitions", baselines.transitions(training.histories, len(counts), asked), {}

        if has_repeats:
            half_life = self._scales.half_life
            by_frequency = own_items.by_frequency(half_life.seconds, counts, trending)
            yield "own frequency", by_frequency, {"half_life": half_life.name}
            yield "own recency", own_items.by_recency(counts, trending), {}


class _TimeScales:
    """The window of the trending items and the half-life of a user's own, each the best on validation."""

    def __init__(self, run: Run, period: float | None) -> None:
        self._run = run
        self._training = TrainingEvents(run, len(run.data.items))
        questions = run.validation_questions()
        self._period = _held_out_period(run, self._training.histories, questions)
        if period is not None and run.split.cut is not None:
            within_period = np.flatnonzero(questions.seconds <= run.split.cut[0] + period)
            if len(within_period) >= _FEWEST_QUESTIONS:
                questions = questions[within_period]
        self._questions = questions[:_MOST_QUESTIONS]

    @cached_property
    def window(self) -> Span | None:
        """None without a clock."""
        if self._period is None:
            return None
        windows = self._spans(self._period, *_WINDOWS)
        return self._best(windows, lambda window: self._training.trending(window, self._questions.histories))

    @cached_property
    def half_life(self) -> Span:
        if self._period is None:
            half_lives = [Span(float(visits), f"{visits} visits") for visits in _HALF_LIVES_IN_VISITS]
        else:
            half_lives = self._spans(self._period, *_HALF_LIVES)[::-2]
        counts = self._training.counts
        filler = self._training.trending(self.window, self._questions.histories)
        return self._best(half_lives, lambda span: own_items.by_frequency(span.seconds, counts, filler))

    def _spans(self, period: float, least: float, most: float) -> list[Span]:
        data = self._run.data
        return round_spans(data, least * period, most * period) or [span_of(data, period or 1.0)]

    def _best(self, spans: list[Span], rule: Callable[[Span], Ranking]) -> Span:
        """Of those that tie, the longest."""
        drop_seen = not self._run.settings.data.keep_seen

        def score(span: Span) -> float:
            return metrics.means(metrics.ranking_hits(rule(span), self._questions, drop_seen))[
                metrics.HEADLINE
            ]

        return max(sorted(spans, reverse=True), key=score)


def _held_out_period(run: Run, training: Histories, validation: Questions) -> float | None:
    """In seconds. None without a clock."""
    if run.learned_until is None:
        return None
    if run.split.cut is not None:
        latest = max(validation.seconds.max(), training.seconds(run.split.test).max())
        return max(float(latest - run.split.cut[0]), 0.0)
    first_events = training.start[training.lengths > 0]
    beginning = np.quantile(training.seconds(first_events), 0.01)  # a few may be from wrong clocks
    return _SHARE_WITHOUT_CUT * float(run.learned_until - beginning)


def _most_needed(asked: Histories) -> int:
    """How many items a ranking must have, for a full list after any of these histories' own are dropped."""
    return metrics.LIST_LENGTH + int(asked.lengths.max())
