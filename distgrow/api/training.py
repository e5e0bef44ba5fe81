"""Training a recommender."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from distgrow.api import outputs
from distgrow.api.data import output_folder, read_log, run_settings
from distgrow.api.loading import load_recommender, open_run
from distgrow.caller_state import entry_point
from distgrow.data.executor import Executor
from distgrow.data.request import ReadRequest
from distgrow.data.updating import updated
from distgrow.errors import UserError
from distgrow.launch.job import worker_range
from distgrow.options.commands import TrainOptions
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import Log, ReadOptions
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.run_folder import RECOMMENDER
from distgrow.storage.settings_files import load_overrides
from distgrow.training.callbacks import Callback

if TYPE_CHECKING:
    from distgrow.retrieval.recommender import Recommender
    from distgrow.training.loop import TrainResult


@declared_keywords
@entry_point
def train(
    log: Log,
    out: PathOrUri,
    settings: Mapping[str, object] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainOptions],
) -> "Recommender":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the file `config`. Each of `callbacks` is called
    with the metrics and the step as training goes on. With `from_run`, the log holds newer events, and
    training starts from that run's model.
    """
    fit(log, out, settings, callbacks=callbacks, **options)
    return load_recommender(out)


@declared_keywords
@entry_point
def fit(
    log: Log,
    out: PathOrUri,
    settings: Mapping[str, object] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainOptions],
) -> "TrainResult":
    """As `train`, but it does not load the model, which may be too large for this process.

    Returns a dictionary of where training ended: the last `step` of those `planned`, the `targets` trained on
    and the `seconds` that took, and the `best` validation metrics, which are those of `best_step`.
    """
    worker_range(options["workers"])  # refuses a bad value before the log is read
    request = ReadRequest(log, **select(ReadOptions, options))
    changes = run_settings(request, load_overrides(options["config"], settings))
    folder = output_folder(request, out)
    scratch = files.scratch_near(folder)
    if options["from_run"] is None:
        parent = None
        data = read_log(request, folder, changes)
    else:
        from distgrow.retrieval.continuing import inherited

        parent = open_run(options["from_run"], RECOMMENDER, options["unfinished"])
        if outputs.same(parent.path, folder):
            raise UserError("--out must be a new folder: the run of --from is left as it is.")
        changes = inherited(parent, changes)
        request = ReadRequest(log, request.options, ties=parent.settings.data.ties)
        data = updated(parent.data, request, Executor(scratch), keeps_duplicates(folder))

    from distgrow.launch.training import fit_run
    from distgrow.retrieval.task import EventDataModule

    data_module = EventDataModule(data, parent, scratch)
    del data  # so that the data module can free a large log once it is stored
    return fit_run(
        folder,
        data_module,
        changes,
        options["workers"],
        options["address"],
        brief=parent is not None,
        callbacks=callbacks,
    )
