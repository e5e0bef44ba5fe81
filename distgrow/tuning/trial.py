"""What each worker of a trial runs: training, and a choice among the settings that only affect ranking."""

from dataclasses import dataclass
from functools import partial

from distgrow.distributed.communicator import Communicator
from distgrow.model.heads.ratio import RatioHead
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.task import RetrievalValidator
from distgrow.retrieval.tasks import task_of
from distgrow.training import loop
from distgrow.training.context import WorkerContext
from distgrow.tuning.space import Point
from distgrow.tuning.sweep import FINISHED, RUNGS


@dataclass(frozen=True)
class TrialResult:
    """How a trial's training ended."""

    status: str  # finished or pruned
    score: float  # on validation: of the whole model if finished, or else the network's last
    ranking: Point  # the ranking settings that it chose


def train(
    run: Run, comm: Communicator, context: WorkerContext, rankings: list[Point], pruning: bool
) -> TrialResult | None:
    """Returns None if the workers were stopped before the end."""
    task = task_of(run)
    ranking: Point = {}
    ranked_metrics: dict[str, float] = {}  # on validation, with that ranking

    def choose_ranking() -> None:
        nonlocal ranking, ranked_metrics
        if rankings and run.settings.model.head == "ratio":
            ranking, ranked_metrics = _best_ranking(run, comm, rankings, task.watched)
            run.settings = run.settings.updated(ranking)
            comm.run_on_rank0(partial(run.record, run.settings, run.fingerprint, run.kind))

    # The choice comes before the rescorer is fitted, since that depends on the network's lists.
    state = loop.train(run, comm, task, context, choose_ranking, RUNGS if pruning else ())
    if not state["finished"]:
        return None
    score = comm.run_on_rank0(partial(task.score, state["best"] | ranked_metrics))
    return TrialResult(FINISHED, score, ranking)


def _best_ranking(
    run: Run, comm: Communicator, rankings: list[Point], watched: str
) -> tuple[Point, dict[str, float]]:
    """The ranking settings under which the trained network validates best, and its metrics with them."""
    network = load_network(run, comm)[0]
    validate = RetrievalValidator(run, network)
    assert isinstance(network.head, RatioHead)
    metrics = []
    for ranking in rankings:
        network.head.settings = run.settings.updated(ranking).fading
        metrics.append(validate())
    scores = [each[watched] for each in metrics]
    best = comm.run_on_rank0(lambda: scores.index(max(scores)))
    return rankings[best], metrics[best]
