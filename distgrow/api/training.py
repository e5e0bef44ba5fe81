"""Training a recommender."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distgrow.api.data import folder_for, read
from distgrow.api.inference import load_recommender, opened
from distgrow.api.outputs import same
from distgrow.caller_state import entry_point
from distgrow.data.preparing import Executor, ReadRequest
from distgrow.data.sources import Log
from distgrow.data.updating import updated
from distgrow.errors import UserError
from distgrow.launch.job import Workers, worker_range
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.settings_files import load_overrides
from distgrow.training.callbacks import Callback

if TYPE_CHECKING:
    from distgrow.retrieval.recommender import Recommender


@entry_point
def train(
    log: Log,
    out: PathOrUri,
    settings: Mapping[str, Any] | None = None,
    *,
    config: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: PathOrUri | None = None,
    unfinished: bool = False,
    callbacks: Sequence[Callback] = (),
    **reading: Any,
) -> "Recommender":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the YAML file `config`. `workers` is a number
    or a range such as `(4, 8)`. With `from_run`, the log has newer events, and training starts from that
    run's model, which may be `unfinished` only if that is set. `reading` is as for `prepare`.
    """
    fit(
        log,
        out,
        settings,
        config=config,
        workers=workers,
        address=address,
        from_run=from_run,
        unfinished=unfinished,
        callbacks=callbacks,
        **reading,
    )
    return load_recommender(out)


@entry_point
def fit(
    log: Log,
    out: PathOrUri,
    settings: Mapping[str, Any] | None = None,
    *,
    config: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: PathOrUri | None = None,
    unfinished: bool = False,
    callbacks: Sequence[Callback] = (),
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes = load_overrides(config, settings)
    worker_range(workers)
    request = ReadRequest(log, **reading)
    folder = folder_for(request, out)
    parent = None
    if from_run is None:
        data = read(request, folder)
    else:
        from distgrow.retrieval.continuing import inherited
        from distgrow.storage.run_folder import RECOMMENDER

        parent = opened(from_run, RECOMMENDER, unfinished)
        if same(parent.path, folder):
            raise UserError("--out must be a new folder: the run of --from is left as it is.")
        changes = inherited(parent, changes)
        data = updated(parent.data, request, Executor(files.scratch_near(folder)), keeps_duplicates(folder))

    from distgrow.launch.training import fit_run
    from distgrow.retrieval.task import EventDataModule

    events = EventDataModule(data, parent)
    del data  # so that a large log can be let go
    return fit_run(folder, events, changes, workers, address, brief=parent is not None, callbacks=callbacks)
