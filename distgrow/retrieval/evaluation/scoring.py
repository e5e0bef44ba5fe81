"""Score models and rules on one set of questions: as a whole, by kind of answer, and by time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distgrow.data.arrays import owners
from distgrow.data.visits import Questions
from distgrow.jit.annotations import IntArray
from distgrow.jit.compiling import kernel
from distgrow.retrieval.evaluation import comparison, metrics
from distgrow.retrieval.evaluation.metrics import HEADLINE, LIST_LENGTH, Hits, Ranking
from distgrow.retrieval.evaluation.rules import Rules, TrainingEvents
from distgrow.retrieval.evaluation.spans import Span, round_spans, span_of
from distgrow.retrieval.top_k import chunks

HEAD_SHARE = 0.2  # of the catalog, by training events; the other items are the tail
COVERAGE_LENGTH = 10  # of the lists whose coverage is measured
_MOST_SPANS = 5  # besides the whole period
_FEWEST_VISITS = 20  # in a span

Report = dict[str, Any]  # the JSON object that `distgrow evaluate` gives, or a part of it


class Outcome(NamedTuple):
    """How one model or rule did on some questions."""

    places: np.ndarray  # [answers] as `metrics.places_in` gives them
    coverage: float  # the share of the catalog that is in any list


def outcome_of(ranking: Ranking, questions: Questions, drop_seen: bool, catalog_size: int) -> Outcome:
    places = []
    is_listed = np.zeros(catalog_size, bool)
    for chunk in chunks(questions.histories, LIST_LENGTH):
        items, scores = ranking(questions.histories[chunk], LIST_LENGTH, drop_seen)
        places.append(metrics.places_in(items, scores, questions.answers[chunk]))
        listed = items[:, :COVERAGE_LENGTH]
        is_listed[listed[(listed >= 0) & (listed < catalog_size)]] = True
    return Outcome(np.concatenate(places), int(np.count_nonzero(is_listed)) / catalog_size)


class Scorer:
    """Some questions, and the parts into which their answers fall for a model that has learned `training`."""

    def __init__(self, questions: Questions, training: TrainingEvents, since: float | None) -> None:
        """With `since`, in seconds, the figures are also given by the time after that moment."""
        self.questions = questions
        self.outcomes: dict[str, Outcome] = {}  # of the rules, once `report` has scored them
        self._run = training.run
        self._question_of = owners(questions.answers.lengths)  # [answers]

        answers = questions.answers.events()
        in_head = _in_head(answers, training.counts[: len(self._run.data.items)], training.counts[answers])
        is_repeat = _are_repeats(questions, len(training.counts))
        self._parts = {
            "head": in_head,
            "tail": ~in_head,
            "repeats": is_repeat,
            "first_time": ~is_repeat,
            "new_items": training.counts[answers] == 0,
        }
        self._spans = {} if since is None else self._spans_within(questions.seconds - since)

    def report(self, name: str, model: Outcome, network: Outcome, rules: Rules) -> Report:
        """The model's figures, and under their keys those of the `network` alone and of the `baselines`."""
        questions = self.questions
        drop_seen = not self._run.settings.data.keep_seen
        model_gain = self.gains(model)[HEADLINE]
        baselines = {}
        for rule, ranking, choices in rules.each(questions.histories, self._parts["repeats"].any()):
            outcome = outcome_of(ranking, questions, drop_seen, len(self._run.data.items))
            lead = comparison.difference(model_gain, self.gains(outcome)[HEADLINE], questions.user)
            baselines[rule] = {**self.figures(outcome), **choices, "difference": lead}
            self.outcomes[rule] = outcome
        return {
            "visits": len(questions),
            "users": len(np.unique(questions.user)),
            **self.figures(model),
            "network": self.figures(network),
            "baselines": baselines,
            "verdict": comparison.verdict(
                name, {rule: each["difference"] for rule, each in baselines.items()}
            ),
        }

    def gains(self, outcome: Outcome) -> dict[str, np.ndarray]:
        """Each metric's value for each question."""
        return metrics.gains(Hits.at(outcome.places, self._question_of))

    def figures(self, outcome: Outcome) -> Report:
        hits = Hits.at(outcome.places, self._question_of)
        figures = {
            **_with_intervals(hits, self.questions.user),
            f"coverage@{COVERAGE_LENGTH}": outcome.coverage,
        }
        for name, is_in_part in self._parts.items():
            figures[name] = self._figures_of_part(outcome, is_in_part)
        figures["by_time"] = []
        for span, within in self._spans.items():
            size = {"span": span.name, "seconds": span.seconds, "visits": len(within)}
            figures["by_time"].append(size | _with_intervals(hits[within], self.questions.user[within]))
        return figures

    def _figures_of_part(self, outcome: Outcome, is_in_part: np.ndarray) -> Mapping[str, float]:
        """Over the questions that have such an answer, as if they had no others. The lists stay whole."""
        if not is_in_part.any():
            return {"events": 0, "visits": 0}
        hits = Hits.at(outcome.places[is_in_part], self._question_of[is_in_part])
        return {"events": int(hits.answers.sum()), "visits": len(hits), **metrics.means(hits)}

    def _spans_within(self, waited: np.ndarray) -> dict[Span, np.ndarray]:
        """A few round spans and then the whole period, each with the questions that are asked within it."""
        data = self._run.data
        period = float(waited.max())
        whole = span_of(data, period)
        by_visits: dict[int, Span] = {}
        for span in round_spans(data, 0, period):
            visits = int(np.count_nonzero(waited <= span.seconds))
            if _FEWEST_VISITS <= visits < len(waited) and span.name != whole.name:
                by_visits.setdefault(visits, span)
        spans = [*list(by_visits.values())[-_MOST_SPANS:], whole]
        return {span: np.flatnonzero(waited <= span.seconds) for span in spans}


def _with_intervals(hits: Hits, users: np.ndarray) -> Report:
    return {**metrics.means(hits), "ci95": metrics.intervals(hits, users)}


def _in_head(answers: np.ndarray, item_events: np.ndarray, answer_events: np.ndarray) -> np.ndarray:
    """Whether each answer is among the most popular items. Of items that tie, the earlier ones are."""
    head_size = max(1, round(HEAD_SHARE * len(item_events)))
    threshold = np.partition(item_events, -head_size)[-head_size]
    places_for_ties = head_size - np.count_nonzero(item_events > threshold)
    last_tied_item = np.flatnonzero(item_events == threshold)[places_for_ties - 1]
    wins_its_tie = (answer_events == threshold) & (answers <= last_tied_item)
    return ((answer_events > threshold) | wins_its_tie) & (answer_events > 0)


def _are_repeats(questions: Questions, codes: int) -> np.ndarray:
    """[answers]: whether each is in its question's history."""
    histories = questions.histories
    answers = questions.answers.compact()
    is_repeat = np.zeros(len(answers.item), bool)
    log = (histories.item, histories.start, histories.stop)
    _find_repeats(*log, answers.item, answers.start, answers.stop, np.full(codes, -1, np.int32), is_repeat)
    return is_repeat


@kernel
def _find_repeats(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    answers: IntArray,
    answer_start: IntArray,
    answer_stop: IntArray,
    seen_by: IntArray,
    is_repeat: np.ndarray,
) -> None:
    for question in range(len(start)):
        for item in events[start[question] : stop[question]]:
            seen_by[item] = question
        for answer in range(answer_start[question], answer_stop[question]):
            is_repeat[answer] = seen_by[answers[answer]] == question
