"""Training a recommender."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.api.data import read
from distgrow.api.using import load_recommender
from distgrow.config import asked_for
from distgrow.data import preparing
from distgrow.data.reader import Log
from distgrow.errors import UserError
from distgrow.files import Named
from distgrow.launch.job import Workers, worker_range

if TYPE_CHECKING:
    from distgrow.recommendation.model import Model


def train(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    **reading: Any,
) -> "Model":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the YAML file `config`. `workers` is a number
    or a range such as `(4, 8)`. With `from_run`, the log has newer events, and training starts from that
    run's model. `reading` is as for `prepare`.
    """
    fit(log, out, settings, config=config, workers=workers, address=address, from_run=from_run, **reading)
    return load_recommender(out)


def fit(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes, folder = asked_for(config, settings), files.locate(out)
    worker_range(workers)
    data = read(log, folder, reading)

    from distgrow.data.joining import joined
    from distgrow.launch.training import fit_run
    from distgrow.run.folder import Run
    from distgrow.training.continuing import inherited
    from distgrow.training.retrieval import Events

    if parent := None if from_run is None else Run(files.locate(from_run)):
        if parent.path == Run(folder).path:
            raise UserError("--out must be a new folder: the run of --from is left as it is.")
        changes = inherited(parent, changes)
        data = joined(parent.data, data, preparing.Workshop(files.scratch_near(folder)))
    events = Events(data, parent)
    del data  # so that a large log can be let go
    return fit_run(folder, events, changes, workers, address, brief=parent is not None)
