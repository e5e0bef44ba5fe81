"""Training and using a reranker."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from distgrow.api import outputs
from distgrow.api.loading import load_reranker, open_run
from distgrow.caller_state import entry_point
from distgrow.launch.job import worker_range
from distgrow.options.commands import RerankerDataOptions, TrainRerankerOptions, UseRerankerOptions
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import ListOptions, Log
from distgrow.rerank.reading import read_history, read_lists
from distgrow.storage.files import Location, PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.run_folder import RECOMMENDER
from distgrow.storage.settings_files import load_overrides
from distgrow.storage.table_writer import write
from distgrow.training.callbacks import Callback

if TYPE_CHECKING:
    from distgrow.rerank.reranker import Reranker
    from distgrow.training.loop import TrainResult
    from distgrow.training.task import DataModule


@declared_keywords
@entry_point
def train_reranker(
    lists: Log,
    out: PathOrUri,
    settings: Mapping[str, object] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainRerankerOptions],
) -> "Reranker":
    """Train a reranker on logged lists, or resume the run in `out`, and return its model.

    `settings` and `callbacks` are as for `train`.
    """
    fit_reranker(lists, out, settings, callbacks=callbacks, **options)
    return load_reranker(out)


@declared_keywords
@entry_point
def fit_reranker(
    lists: Log,
    out: PathOrUri,
    settings: Mapping[str, object] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainRerankerOptions],
) -> "TrainResult":
    """As `train_reranker`, but it does not load the model. Returns where training ended, as `fit` does."""
    changes = load_overrides(options["config"], settings)
    worker_range(options["workers"])  # refuses a bad value before the lists are read
    folder = outputs.checked(out, logs=[lists, options["history"]])
    data_module = list_data_module(lists, folder, options)

    from distgrow.launch.training import fit_run

    return fit_run(folder, data_module, changes, options["workers"], options["address"], callbacks=callbacks)


@declared_keywords
@entry_point
def evaluate_reranker(run: PathOrUri, lists: Log, **options: Unpack[UseRerankerOptions]) -> dict[str, Any]:
    """Load a reranker, and return the report of `Reranker.evaluate`."""
    reranker = load_reranker(run, options["unfinished"])
    return reranker.evaluate(lists, **select(ListOptions, options))


@declared_keywords
@entry_point
def apply_reranker(run: PathOrUri, lists: Log, out: PathOrUri, **options: Unpack[UseRerankerOptions]) -> int:
    """Write the table of `Reranker.apply` to a Parquet or CSV file. Returns the number of rows."""
    target = outputs.checked_table(out, logs=[lists, options["history"]])
    reranker = load_reranker(run, options["unfinished"])
    table = reranker.apply(lists, **select(ListOptions, options))
    return write(iter([table]), target)


def list_data_module(lists: Log, folder: Location, options: RerankerDataOptions) -> "DataModule":
    """What the run or the sweep in `folder` learns from."""
    table = read_lists(lists, feedback=True, options=options)
    history = read_history(options, keeps_duplicates(folder))

    from distgrow.rerank.task import ListDataModule
    from distgrow.retrieval.first_stage import RetrievalStage

    first_stage = None
    if options["from_run"] is not None:
        first_stage = RetrievalStage(open_run(options["from_run"], RECOMMENDER, options["unfinished"]))
    return ListDataModule(table, history, first_stage)
