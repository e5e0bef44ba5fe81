"""Keep a run training: restart failed workers from the last checkpoint, and turn a signal into one."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from distgrow.errors import Interrupted, WorkerError
from distgrow.launch.worker_group import WorkerGroup
from distgrow.messages import logger
from distgrow.retrieval import tasks
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.training import checkpoint


def supervised(launch: WorkerGroup) -> dict[str, Any]:
    """The state at the end of training."""
    run, train = launch.run, launch.run.settings.train
    saved, restarts = checkpoint.read_state(run).step, 0
    with _stopping_gently(run) as asked:
        while True:
            try:
                state: dict[str, Any] = launch.train(tasks.train, train.timeout)
                if state["finished"]:
                    return state
                if asked.is_set() or run.stop_request.exists():
                    raise Interrupted(f"Stopped at step {state['step']:,}. The same command resumes the run.")
                raise WorkerError("A worker was told to end.")
            except WorkerError as error:
                step = checkpoint.read_state(run).step
                saved, restarts = step, 1 + restarts * (step == saved)
                if restarts > train.restarts or asked.is_set() or not getattr(launch.driver, "alive", False):
                    raise
                logger.warning("%s Starting the workers again, from step %s.", error, f"{step:,}")


@contextlib.contextmanager
def _stopping_gently(run: Run) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks the workers for a checkpoint. A second one does not wait for it."""
    before, asked = run.event_log.end(), threading.Event()

    def request(*_: Any) -> None:
        if asked.is_set() or all(event["event"] != "start" for event in run.event_log.read(before)[0]):
            raise Interrupted("Stopped. The same command resumes the run from its last checkpoint.")
        asked.set()
        run.stop_request.touch()
        logger.warning("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {
        number: signal.signal(number, request) for number in signals if signal.getsignal(number) is not None
    }
    try:
        yield asked
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if asked.is_set():
            files.remove(run.stop_request)
