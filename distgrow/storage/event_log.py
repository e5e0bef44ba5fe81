"""What happened while a run trained: JSON lines that the first worker adds and the command follows."""

import json
import time
from contextlib import suppress
from typing import Any

from distgrow.storage.files import Location
from distgrow.storage.remote import Remote

_REMOTE_SECONDS = 2  # between objects that hold only progress


class EventLog:
    """An object cannot grow, so in object storage the file is a folder of numbered parts."""

    def __init__(self, location: Location) -> None:
        self._location, self._unsent, self._sent_at = location, b"", 0.0
        self._part: int | None = None

    def end(self) -> int:
        """A cursor for `read`, from which only new events come."""
        if isinstance(self._location, Remote):
            return len(list(self._location.iterdir()))
        return self._location.stat().st_size if self._location.exists() else 0

    def add(self, event: str, **values: Any) -> None:
        """Failing to report is no reason to stop training."""
        line = json.dumps({"event": event, "time": time.time(), **values}).encode() + b"\n"
        with suppress(OSError):
            if not isinstance(self._location, Remote):
                with self._location.open("ab") as file:
                    file.write(line)
                return
            self._unsent += line
            if event != "progress" or time.monotonic() - self._sent_at > _REMOTE_SECONDS:
                self._part = self.end() if self._part is None else self._part
                (self._location / str(self._part)).write_bytes(self._unsent)
                self._part, self._unsent, self._sent_at = self._part + 1, b"", time.monotonic()

    def read(self, cursor: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The events from a cursor on, and the next cursor."""
        text = b""
        with suppress(OSError):
            if isinstance(self._location, Remote):
                while True:
                    text, cursor = text + (self._location / str(cursor)).read_bytes(), cursor + 1
            with self._location.open("rb") as file:
                file.seek(cursor)
                text = b"".join(file.read().rpartition(b"\n")[:2])
            cursor += len(text)
        # A full disk or a kill can cut a line short, and the next one then follows it.
        return [json.loads(line[line.rfind(b'{"event"') :]) for line in text.splitlines()], cursor
