"""A run's metrics as a TensorBoard event file."""

import contextlib
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar


class TensorBoardWriter:
    """A callback that writes each metric as a scalar. A full disk costs the metrics, and not the run.

    The usual `SummaryWriter` writes on a thread that a full disk ends, and then waits for it for ever.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"))

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        with contextlib.suppress(OSError):
            for name, value in metrics.items():
                self._writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
            self._writer.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()
