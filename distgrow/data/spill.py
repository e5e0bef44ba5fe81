"""Where one stage of preparing leaves tables for the next: in memory, on disk, or on shared storage."""

from __future__ import annotations

import itertools
import mmap
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.remote import Remote

IN_MEMORY = 384 << 20  # bytes of one stage
BlockRef = Callable[[], pa.Table]  # fetches a table


class SpillStore(Protocol):
    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]: ...


def _packed(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _unpacked(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


class Spill:
    """A file with no name, which is gone with the last thing that refers to it, however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._lock = folder or tempfile.gettempdir(), threading.Lock()
        self._file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def add(self, content: Any) -> int:
        """Add a buffer or an array. Returns where it starts."""
        with self._lock:
            try:
                self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                start, left = self._file.tell(), memoryview(content).cast("B")
                while left:
                    left = left[self._file.write(left) :]
            except OSError as error:
                raise UserError(f"Cannot put working files in {self._folder}: {error}") from error
            return start

    def read(self, start: int, size: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), size, start)

    def mapped(self) -> pa.Buffer:
        assert self._file
        return pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


class Local:
    """For the threads of one process."""

    def __init__(self, folder: Path | None) -> None:
        self._spill, self._held = Spill(folder), 0

    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]:
        return [self._put(table) for table in tables]

    def _put(self, table: pa.Table) -> BlockRef:
        self._held += table.nbytes
        if self._held <= IN_MEMORY:
            return lambda: table
        spill, content = self._spill, _packed(table)
        start, size = spill.add(content), len(content)
        return lambda: _unpacked(spill.read(start, size))


class Shared:
    """For the nodes of a cluster."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]:
        location = self._folder / uuid.uuid4().hex
        with files.atomic(location) as draft, draft.open("wb") as file:
            ends = list(itertools.accumulate((file.write(_packed(table)) for table in tables), initial=0))
        return [partial(_fetch, location, start, end - start) for start, end in itertools.pairwise(ends)]


def _fetch(location: Location, start: int, size: int) -> pa.Table:
    if isinstance(location, Remote):
        return _unpacked(location.read_bytes(start, size))
    with location.open("rb") as file:
        return _unpacked(os.pread(file.fileno(), size, start))


def joined(parts: Iterable[pa.Table], folder: Path | None) -> pa.Table:
    """Tables without nulls, end to end, each column in one piece. Large ones are mapped from disk."""
    parts, held = iter(parts), []
    for part in parts:
        held.append(part)
        if sum(each.nbytes for each in held) > IN_MEMORY:
            break
    else:
        return pa.concat_tables(held).combine_chunks()
    columns = {field.name: _Column(field.type, folder) for field in held[0].schema}
    for part in itertools.chain((held.pop(0) for _ in range(len(held))), parts):
        for name, column in columns.items():
            for chunk in part[name].chunks:
                column.add(chunk)
    return pa.table({name: column.whole() for name, column in columns.items()})


class _Column:
    def __init__(self, kind: pa.DataType, folder: Path | None) -> None:
        self._kind, self._length, self._values = kind, 0, Spill(folder)
        self._offsets = Spill(folder) if kind == pa.large_string() else None
        if self._offsets:
            self._offsets.add(np.zeros(1, np.int64))

    def add(self, array: pa.Array) -> None:
        self._length += len(array)
        if not len(array):
            return
        if not self._offsets:
            self._values.add(bytes_of(array))
            return
        _, offsets, text = array.buffers()
        ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
        self._offsets.add(ends[1:] - ends[0] + self._values.add(text[ends[0] : ends[-1]]))

    def whole(self) -> pa.Array:
        buffers = [spill.mapped() for spill in (self._offsets, self._values) if spill]
        return pa.Array.from_buffers(self._kind, self._length, [None, *buffers])


def bytes_of(array: pa.Array) -> pa.Buffer:
    """Of values that have one width."""
    width = array.type.byte_width
    return array.buffers()[1].slice(array.offset * width, len(array) * width)
