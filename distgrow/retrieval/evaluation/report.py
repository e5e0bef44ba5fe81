"""Score a run's held-out test events, beside the network alone and the baselines."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distgrow.config import Settings
from distgrow.data.visits import Questions, questions_of
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation.rules import Rules, TrainingEvents
from distgrow.retrieval.evaluation.scoring import Outcome, Report, Scorer, outcome_of
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK

__all__ = ["ModelOutcomes", "Report", "about", "evaluate", "model_name", "model_outcomes"]


def model_name(settings: Settings) -> str:
    """What reports call the model. Only the ratio head is the paper's."""
    return "PreferGrow" if settings.model.head == "ratio" else "distgrow"


def evaluate(run: Run, comm: Communicator) -> Report:
    """Every worker calls this. Rank 0 gets the report, and the others an empty one."""
    questions = questions_of(run.data, run.split.test)
    outcomes = model_outcomes(run, comm, [questions])
    if comm.rank != 0:
        return {}

    training = TrainingEvents(run, len(run.data.items))
    cut = None if run.split.cut is None else float(run.split.cut[0])
    scorer = Scorer(questions, training, cut)
    rules = Rules(training, run, period=None)
    return {
        **about(run, outcomes),
        "holdout": _holdout(run),
        "events": len(run.split.test),
        **scorer.report(model_name(run.settings), outcomes.model[0], outcomes.network[0], rules),
    }


class ModelOutcomes(NamedTuple):
    """How a run's model and its network alone did on each of some sets of questions."""

    model: list[Outcome]
    network: list[Outcome]
    step: int  # of the checkpoint
    is_rescored: bool


def model_outcomes(
    run: Run,
    comm: Communicator,
    question_sets: Sequence[Questions],
    popularity: Callable[[], np.ndarray] | None = None,
    with_network: bool = True,
) -> ModelOutcomes:
    """Every worker calls this. The model is freed afterwards. `popularity` is as for `TopK`."""
    drop_seen = not run.settings.data.keep_seen

    def outcomes(top_k: TopK) -> list[Outcome]:
        return [outcome_of(top_k.rank, each, drop_seen, len(run.data.items)) for each in question_sets]

    network, step = load_network(run, comm)
    model = with_rescorer(run, network)
    is_rescored = model is not network
    of_model = outcomes(TopK(model, popularity=popularity))
    of_network = outcomes(TopK(network, popularity=popularity)) if is_rescored and with_network else of_model
    return ModelOutcomes(of_model, of_network, step, is_rescored)


def about(run: Run, outcomes: ModelOutcomes) -> Report:
    """What a report says of its run."""
    settings = run.settings.data
    return {
        "model": model_name(run.settings),
        "split": settings.split,
        "ties": "basket" if run.data.schema.baskets else "order",
        "target_types": settings.target_types,
        "keep_seen": settings.keep_seen,
        "has_clock": run.data.schema.has_clock,
        "caught_up": run.delivered is not run,
        "step": outcomes.step,
        "items": len(run.data.items),
        "memory": outcomes.is_rescored,
    }


def _holdout(run: Run) -> str:
    """`end` for all events after a moment, and `last` for users' last events, wherever in time they lie."""
    return "end" if run.split.cut is not None or run.settings.data.split == "time" else "last"
