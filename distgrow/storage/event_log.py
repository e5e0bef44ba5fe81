"""What happened while a run trained: JSON lines that the first worker adds and the command follows."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from distgrow.storage.files import Location
from distgrow.storage.remote import Remote

_PROGRESS_UPLOAD_SECONDS = 2  # between objects that hold only progress
_LINE_START = b'{"event"'


class EventLog:
    """An append-only log of a run's events, each a JSON object with its name under `event`."""

    def __init__(self, location: Location) -> None:
        self._lines = _RemoteLines(location) if isinstance(location, Remote) else _LocalLines(location)

    def end(self) -> int:
        """A cursor for `read`, from which only new events come."""
        return self._lines.end()

    def add(self, event: str, **values: Any) -> None:
        line = json.dumps({"event": event, "time": time.time(), **values}).encode() + b"\n"
        with suppress(OSError):  # failing to report is no reason to stop training
            self._lines.append(line, can_wait=event == "progress")

    def read(self, cursor: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The events from a cursor on, and the next cursor."""
        text, cursor = self._lines.read(cursor)
        # A full disk or a kill can cut a line short, and the next one then follows it.
        events = [json.loads(line[line.rfind(_LINE_START) :]) for line in text.splitlines()]
        return events, cursor


class _LocalLines:
    """A file that grows. A cursor is an offset in bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def end(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def append(self, line: bytes, can_wait: bool) -> None:
        with self._path.open("ab") as file:
            file.write(line)

    def read(self, cursor: int) -> tuple[bytes, int]:
        try:
            with self._path.open("rb") as file:
                file.seek(cursor)
                text = file.read()
        except OSError:
            return b"", cursor
        whole_lines = text[: text.rfind(b"\n") + 1]
        return whole_lines, cursor + len(whole_lines)


class _RemoteLines:
    """A folder of numbered parts, since an object cannot grow. A cursor is the number of a part."""

    def __init__(self, folder: Remote) -> None:
        self._folder = folder
        self._unsent = b""
        self._last_upload = 0.0
        self._next_part: int | None = None  # unknown until the first upload

    def end(self) -> int:
        return len(list(self._folder.iterdir()))

    def append(self, line: bytes, can_wait: bool) -> None:
        self._unsent += line
        if can_wait and time.monotonic() - self._last_upload <= _PROGRESS_UPLOAD_SECONDS:
            return
        if self._next_part is None:
            self._next_part = self.end()
        (self._folder / str(self._next_part)).write_bytes(self._unsent)
        self._next_part += 1
        self._unsent = b""
        self._last_upload = time.monotonic()

    def read(self, cursor: int) -> tuple[bytes, int]:
        text = b""
        while True:
            try:
                text += (self._folder / str(cursor)).read_bytes()
            except OSError:  # the part is not there yet
                return text, cursor
            cursor += 1
