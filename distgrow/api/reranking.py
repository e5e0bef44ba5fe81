"""Training and tuning a reranker."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.api.tuning import checked_search, swept
from distgrow.api.using import load_recommender, load_reranker
from distgrow.config import asked_for
from distgrow.data import preparing
from distgrow.data.reader import Log
from distgrow.files import Named
from distgrow.launch.job import Workers, worker_range
from distgrow.rerank.reading import read_lists
from distgrow.tuning.sweep import Sweep

if TYPE_CHECKING:
    from distgrow.recommendation.reranking import ListModel
    from distgrow.training.course import Material


def _material(lists: Log, history: Log, from_run: Named | None, reading: dict[str, Any]) -> "Material":
    table = read_lists(lists, True, **reading)
    events = (
        None
        if history is None
        else preparing.announced(
            preparing.prepare(preparing.Request(history, time_format=reading.get("time_format")))
        )
    )

    from distgrow.training.reranking import LoggedLists

    return LoggedLists(table, events, None if from_run is None else load_recommender(from_run))


def train_reranker(
    lists: Log, out: Named, settings: Mapping[str, Any] | None = None, **options: Any
) -> "ListModel":
    """Train a reranker on logged lists, or resume the run in `out`. `options` are those of `fit_reranker`."""
    fit_reranker(lists, out, settings, **options)
    return load_reranker(out)


def fit_reranker(
    lists: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    history: Log = None,
    from_run: Named | None = None,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Returns where training ended.

    `history` is a log of the users' events, and `from_run` a recommender to start from. `reading` names
    columns, such as `feedback_column`.
    """
    changes = asked_for(config, settings)
    worker_range(workers)
    material = _material(lists, history, from_run, reading)

    from distgrow.launch.training import fit_run

    return fit_run(files.locate(out), material, changes, workers, address)


def tune_reranker(
    lists: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    test: Log = None,
    history: Log = None,
    from_run: Named | None = None,
    space: Named | Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    search: str = "optuna",
    pruning: bool = True,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """As `tune`. The winner is evaluated on the lists of `test`, if there are any."""
    changes, folder = asked_for(config, settings), files.locate(out)
    how, tested = (
        checked_search(space, trials, seconds, search, pruning, workers),
        test is not None and read_lists(test, True, **reading),
    )
    found = swept(folder, _material(lists, history, from_run, reading), None, changes, how, workers, address)
    return found | {"test": load_reranker(Sweep(folder).best).evaluate(tested) if test is not None else None}
