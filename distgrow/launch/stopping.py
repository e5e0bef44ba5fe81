"""Stop a run's workers gracefully: they write a checkpoint first, so that no step is lost."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from distgrow.errors import Interrupted
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.storage.run_folder import RunFolder


class GracefulStop:
    """The caller's means to stop training: a file in the run's folder, which the workers look for."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._first_event = run.event_log.end()
        self.is_requested = False

    def request(self) -> None:
        self.is_requested = True
        self._run.stop_request.touch()

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Within the block, Ctrl-C and SIGTERM request the stop."""
        earlier_handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # one that was set from C could not be put back
                    earlier_handlers[number] = signal.signal(number, self._handle_signal)
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)

    def _handle_signal(self, *_: object) -> None:
        """The first signal asks for a checkpoint. A second does not wait, nor one before training starts."""
        if self.is_requested or not self._has_training_started():
            raise Interrupted("Stopped. The same command resumes the run from its last checkpoint.")
        self.request()
        logger.warning("Stopping after a checkpoint. Press Ctrl-C again to stop at once.")

    def _has_training_started(self) -> bool:
        events, _ = self._run.event_log.read(self._first_event)
        return any(event["event"] == "start" for event in events)


@contextlib.contextmanager
def graceful_stop(run: RunFolder) -> Iterator[GracefulStop]:
    """A `GracefulStop` whose request is withdrawn when the block ends."""
    stop = GracefulStop(run)
    try:
        yield stop
    finally:
        if stop.is_requested:
            files.remove(run.stop_request)
