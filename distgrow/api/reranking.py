"""Training and tuning a reranker."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distgrow.api import outputs
from distgrow.api.inference import load_recommender, load_reranker
from distgrow.api.tuning import checked_search, swept
from distgrow.caller_state import entry_point
from distgrow.data.sources import Log
from distgrow.launch.job import Workers, worker_range
from distgrow.rerank.reading import read_history, read_lists
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.settings_files import load_overrides
from distgrow.training.callbacks import Callback
from distgrow.tuning.sweep import Sweep

if TYPE_CHECKING:
    from distgrow.rerank.reranker import Reranker
    from distgrow.training.task import DataModule


def _data_module(
    lists: Log,
    history: Log,
    from_run: PathOrUri | None,
    unfinished: bool,
    folder: files.Location,
    reading: dict[str, Any],
) -> "DataModule":
    table = read_lists(lists, True, **reading)
    events = None if history is None else read_history(history, reading, keeps_duplicates(folder))

    from distgrow.rerank.task import ListDataModule

    stage = None if from_run is None else load_recommender(from_run, None, unfinished, private=False)
    return ListDataModule(table, events, stage)


@entry_point
def train_reranker(
    lists: Log, out: PathOrUri, settings: Mapping[str, Any] | None = None, **options: Any
) -> "Reranker":
    """Train a reranker on logged lists, or resume the run in `out`. `options` are those of `fit_reranker`."""
    fit_reranker(lists, out, settings, **options)
    return load_reranker(out)


@entry_point
def fit_reranker(
    lists: Log,
    out: PathOrUri,
    settings: Mapping[str, Any] | None = None,
    *,
    history: Log = None,
    from_run: PathOrUri | None = None,
    config: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    unfinished: bool = False,
    callbacks: Sequence[Callback] = (),
    **reading: Any,
) -> dict[str, Any]:
    """Returns where training ended.

    `history` is a log of the users' events, and `from_run` a recommender to start from. `reading` names
    columns, such as `feedback_column`.
    """
    changes = load_overrides(config, settings)
    worker_range(workers)
    folder = outputs.checked(out, [lists, history])
    data_module = _data_module(lists, history, from_run, unfinished, folder, reading)

    from distgrow.launch.training import fit_run

    return fit_run(folder, data_module, changes, workers, address, callbacks=callbacks)


@entry_point
def tune_reranker(
    lists: Log,
    out: PathOrUri,
    settings: Mapping[str, Any] | None = None,
    *,
    test: Log = None,
    history: Log = None,
    from_run: PathOrUri | None = None,
    space: PathOrUri | Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    search: str = "optuna",
    pruning: bool = True,
    config: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    unfinished: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """As `tune`. The winner is evaluated on the lists of `test`, if there are any."""
    changes = load_overrides(config, settings)
    folder = outputs.checked(out, [lists, history, test])
    how = checked_search(space, trials, seconds, search, pruning, workers)
    tested = None if test is None else read_lists(test, True, **reading)
    data_module = _data_module(lists, history, from_run, unfinished, folder, reading)
    found = swept(folder, data_module, None, changes, how, workers, address)
    return found | {"test": load_reranker(Sweep(folder).best).evaluate(tested) if test is not None else None}
