"""The verbs, for Python. The command line calls the same ones."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.config import Settings, flatten, read_settings
from distgrow.data import prepared
from distgrow.data.reader import Log
from distgrow.data.split import make_split
from distgrow.errors import Interrupted, UserError
from distgrow.messages import logger

if TYPE_CHECKING:  # torch is imported only once the input has been found good
    from distgrow.recommendation.model import Model
    from distgrow.run.folder import Run

Folder = str | os.PathLike[str]
LONG_JOB = 20_000_000  # targets


def _local(folder: Folder) -> Path:
    if "://" in os.fspath(folder):
        raise UserError(f"{folder} is a URI. Prepared data and runs need a local or mounted folder.")
    return Path(folder).expanduser()


def _read(
    log: Log,
    *,
    valid: Log = None,
    test: Log = None,
    user_column: str | int | None = None,
    item_column: str | int | None = None,
    time_column: str | int | None = None,
) -> prepared.Prepared:
    given = {"user": user_column, "item": item_column, "time": time_column}
    data = prepared.prepare(
        log, {role: None if c is None else str(c) for role, c in given.items()}, valid, test
    )
    summary = data.summary()
    logger.info("Read {events:,} events of {users:,} users on {items:,} items.".format(**summary))
    if data.dropped:
        logger.warning("Dropped %d rows that have no user or no item.", data.dropped)
    if summary["order"] == "file":
        logger.warning(
            "No time column was found, so events are taken in file order. --time-column names one."
        )
    return data


def prepare(log: Log, out: Folder, **reading: Any) -> dict[str, Any]:
    """Read a log once, for many runs, and return its counts.

    `reading` takes `user_column`, `item_column`, `time_column`, and `valid` and `test` for a given split.
    """
    folder = _local(out)
    if (
        not prepared.is_prepared(folder)
        and folder.exists()
        and not (folder.is_dir() and not any(folder.iterdir()))
    ):
        raise UserError(f"{out} exists and is not prepared data. Choose another --out.")
    data = _read(log, **reading)
    if not prepared.is_prepared(folder):
        data.save(folder.absolute())
    elif prepared.load(folder).fingerprint != data.fingerprint:
        raise UserError(f"{out} holds other prepared data. Choose another --out.")
    return data.summary()


def train(
    log: Log,
    out: Folder,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Folder | None = None,
    workers: int | None = None,
    address: str | None = None,
    **reading: Any,
) -> "Model":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the YAML file `config`. `reading` is as for
    `prepare`.
    """
    fit(log, out, settings, config=config, workers=workers, address=address, **reading)
    return load(out)


def fit(
    log: Log,
    out: Folder,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Folder | None = None,
    workers: int | None = None,
    address: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes = (read_settings(Path(config)) if config else {}) | dict(flatten(settings or {}))
    asked, folder = Settings().updated(changes), _local(out)
    _check_workers(workers)
    data = _read(log, **reading)
    if "data.split" not in changes and "part" in data.events.column_names:
        asked = asked.updated({"data.split": "given"})
    elif "data.split" not in changes and asked.data.split_at is not None:
        asked = asked.updated({"data.split": "time"})
    split = make_split(data, asked)

    from distgrow import console
    from distgrow.launch.launcher import check_machine, launched
    from distgrow.run import checkpoint
    from distgrow.run.folder import Run
    from distgrow.training import defaults, loop

    run = Run(folder)
    chosen = defaults.resolve(asked, split.training(data), len(data.items), run.stored_settings())
    run.check_same(chosen, data)
    check_machine(workers, chosen.train.device, address)
    with run.claimed():
        run.begin(chosen, data, split)
        del data, split  # the run's own copy is memory-mapped
        logger.info(
            "Split: %s, with seen items %s.",
            chosen.data.split,
            "kept" if chosen.data.keep_seen else "dropped",
        )
        pace = loop.resumed_pace(run, loop.batches_of(run))
        if pace.state.step >= pace.end and not checkpoint.lacks_memory(run):
            logger.info("This run has finished. Raise train.epochs or train.max_steps to train on.")
            return vars(pace.state)
        long_job = (pace.end - pace.state.step) * (chosen.train.batch or 0) > LONG_JOB
        with launched(
            "distgrow.training.loop:train", run, workers, chosen.train.device, address, long_job
        ) as go:
            if not run.has_tree:
                _partition(run)
            with console.following(run), _stopping_gently(run):
                state = go()
        run.metrics.unlink(missing_ok=True)
    if not state["finished"]:
        raise Interrupted(f"Stopped at step {state['step']:,}. The same command resumes the run.")
    return state


def _partition(run: "Run") -> None:
    from distgrow.training.catalog import build_catalog

    tree, vectors = build_catalog(run.split.training(run.data), len(run.data.items), run.settings)
    run.save_catalog(tree, vectors.numpy())
    logger.info(f"Partitioned the catalog into {tree.rank:,} cluster{'s' * (tree.rank > 1)}.")


def _check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise UserError(f"--workers must be at least 1, not {workers}.")


@contextlib.contextmanager
def _stopping_gently(run: "Run") -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks the workers for a checkpoint. A second one does not wait for it."""
    before = run.progress.stat().st_size

    def request(*_: Any) -> None:
        if run.stop_request.exists() or run.progress.stat().st_size == before:  # nothing to save yet
            raise Interrupted("Stopped. The same command resumes the run from its last checkpoint.")
        run.stop_request.touch()
        logger.warning("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, request) for number in signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        run.stop_request.unlink(missing_ok=True)


def evaluate(run: Folder, *, workers: int | None = None, address: str | None = None) -> dict[str, Any]:
    """Score the test events, beside the baselines. The report is kept as the run's `metrics.json`."""
    from distgrow.launch.launcher import launched
    from distgrow.run.checkpoint import delivered_step
    from distgrow.run.folder import Run

    _check_workers(workers)
    opened = Run(_local(run))
    device = "cpu" if opened.settings.train.device == "cpu" else "auto"
    delivered_step(opened)
    with launched("distgrow.evaluation.report:evaluate", opened, workers, device, address) as go:
        report = go()
    if os.access(opened.path, os.W_OK):
        files.write_json(opened.metrics, report)
    return report


def load(run: Folder) -> "Model":
    """Open a trained run, to recommend from it."""
    from distgrow.recommendation.model import Model

    return Model(_local(run))
