"""Training a recommender."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.api.data import folder_for, keeps_duplicates, read
from distgrow.api.outputs import same
from distgrow.api.using import load_recommender, opened
from distgrow.config import asked_for
from distgrow.data.preparing import Request, Workshop
from distgrow.data.sources import Log
from distgrow.data.updating import updated
from distgrow.errors import UserError
from distgrow.files import Named
from distgrow.guest import entry_point
from distgrow.launch.job import Workers, worker_range

if TYPE_CHECKING:
    from distgrow.recommendation.model import Model


@entry_point
def train(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    unfinished: bool = False,
    **reading: Any,
) -> "Model":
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
        **reading,
    )
    return load_recommender(out)


@entry_point
def fit(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    unfinished: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes = asked_for(config, settings)
    worker_range(workers)
    request = Request(log, **reading)
    folder = folder_for(request, out)
    parent = None
    if from_run is None:
        data = read(request, folder)
    else:
        from distgrow.run.folder import RECOMMENDER
        from distgrow.training.continuing import inherited

        parent = opened(from_run, RECOMMENDER, unfinished)
        if same(parent.path, folder):
            raise UserError("--out must be a new folder: the run of --from is left as it is.")
        changes = inherited(parent, changes)
        data = updated(parent.data, request, Workshop(files.scratch_near(folder)), keeps_duplicates(folder))

    from distgrow.launch.training import fit_run
    from distgrow.training.retrieval import Events

    events = Events(data, parent)
    del data  # so that a large log can be let go
    return fit_run(folder, events, changes, workers, address, brief=parent is not None)
