"""Score a run's delivered model on later events: visit by visit, and as one list for each user."""

from functools import partial

import numpy as np
import pyarrow as pa

from distgrow.data import recent
from distgrow.data.visits import Questions
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import comparison
from distgrow.retrieval.evaluation.later_events import LaterEvents
from distgrow.retrieval.evaluation.metrics import HEADLINE
from distgrow.retrieval.evaluation.per_user import PerUser
from distgrow.retrieval.evaluation.report import ModelOutcomes, about, model_name, model_outcomes
from distgrow.retrieval.evaluation.rules import Rules, TrainingEvents
from distgrow.retrieval.evaluation.scoring import Outcome, Report, Scorer
from distgrow.retrieval.run import Run
from distgrow.storage.files import Location


def evaluate_later(
    run: Run, comm: Communicator, events: LaterEvents, against: Location | None, per_user: bool
) -> tuple[Report, pa.Table | None]:
    """Every worker calls this. Rank 0 gets the report, and with `per_user` the table of users."""
    question_sets, codes = _question_sets(events, run)
    outcomes = _delivered_outcomes(run, comm, question_sets, with_network=True)
    rival = None
    if against is not None:
        other = Run(against)
        rival = _delivered_outcomes(other, comm, _question_sets(events, other)[0], with_network=False)
    if comm.rank != 0:
        return {}, None

    name = model_name(run.settings)
    training = TrainingEvents(run.delivered, codes)
    since = run.delivered.learned_until
    period = None if since is None else float(question_sets["visits"].seconds.max() - since)
    rules = Rules(training, run, period)
    table = PerUser(events.data.user_ids, question_sets["period"].histories.lengths)
    parts = {}
    for index, (key, questions) in enumerate(question_sets.items()):
        scorer = Scorer(questions, training, since if key == "visits" else None)
        models = {"": outcomes.model[index]}
        parts[key] = scorer.report(name, outcomes.model[index], outcomes.network[index], rules)
        if rival is not None:
            models["against"] = rival.model[index]
            parts[key]["against"] = _against(scorer, outcomes.model[index], rival.model[index])
        if per_user and key != "first_visits":
            table.add("period" if key == "period" else "", scorer, models)

    report = {
        **about(run, outcomes),
        "holdout": None,
        "events": _events_in(question_sets["visits"]),
        "history_only": events.history_only,
        **parts["visits"],
        "first_visits": parts.get("first_visits"),
        "period": {"events": _events_in(question_sets["period"]), **parts["period"]},
    }
    return report, table.table() if per_user else None


def _question_sets(events: LaterEvents, run: Run) -> tuple[dict[str, Questions], int]:
    """The questions by their part of the report, and the number of item codes.

    New users' first visits stand apart, as no model can tell those users from each other.
    """
    (visits, period), codes = events.in_codes_of(run.delivered)
    has_history = visits.histories.lengths > 0
    if has_history.all() or not has_history.any():
        return {"visits": visits, "period": period}, codes
    return {"visits": visits[has_history], "first_visits": visits[~has_history], "period": period}, codes


def _delivered_outcomes(
    run: Run, comm: Communicator, question_sets: dict[str, Questions], with_network: bool
) -> ModelOutcomes:
    """A user with no history gets the list that `recommend` would give."""
    popularity = partial(recent.popularity, run.delivered.data)
    return model_outcomes(run.delivered, comm, list(question_sets.values()), popularity, with_network)


def _events_in(questions: Questions) -> int:
    return int(np.sum(questions.answers.lengths))


def _against(scorer: Scorer, ours: Outcome, theirs: Outcome) -> Report:
    """The other run's figures, and the paired difference from it in each metric."""
    their_gains = scorer.gains(theirs)
    differences = {
        metric: comparison.difference(gain, their_gains[metric], scorer.questions.user)
        for metric, gain in scorer.gains(ours).items()
    }
    headline = differences[HEADLINE]
    return {
        **scorer.figures(theirs),
        "difference": headline,
        "differences": differences,
        "winner": comparison.winner(headline, "model", "against"),
        "text": comparison.in_words(headline, "This run", "the other run"),
    }
