"""Tables that may not fit in memory: kept between the stages of preparing, and joined at the end."""

from __future__ import annotations

import itertools
import mmap
import os
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location

IN_MEMORY = 384 << 20  # bytes of one store, or of one joined table, before it spills to disk


class BlockRef(Protocol):
    """A reference to a table in a spill store."""

    def fetch(self) -> pa.Table: ...


class SpillStore(Protocol):
    """A place where the tasks of one stage leave tables for those of the next."""

    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]: ...


class LocalSpillStore:
    """A store for the threads of one process: in memory up to `IN_MEMORY` bytes, and then in a file.

    The file is freed with the last reference to a block in it.
    """

    def __init__(self, folder: Path | None) -> None:
        self._file = _SpillFile(folder)
        self._bytes_put = 0

    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]:
        return [self._put(table) for table in tables]

    def _put(self, table: pa.Table) -> BlockRef:
        self._bytes_put += table.nbytes
        if self._bytes_put <= IN_MEMORY:
            return _MemoryBlock(table)
        content = _serialize(table)
        start = self._file.append(content)
        return _SpilledBlock(self._file, start, len(content))


class SharedSpillStore:
    """A store for the nodes of a cluster: a folder that they all reach, with a file for each `put`."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def put(self, tables: Iterable[pa.Table]) -> list[BlockRef]:
        location = self._folder / uuid.uuid4().hex
        blocks: list[BlockRef] = []
        with files.atomic(location) as draft, draft.open("wb") as file:
            for table in tables:
                start = file.tell()
                size = file.write(_serialize(table))
                blocks.append(_SharedBlock(location, start, size))
        return blocks


@dataclass(frozen=True)
class _MemoryBlock:
    """A table that has stayed in memory."""

    table: pa.Table

    def fetch(self) -> pa.Table:
        return self.table


@dataclass(frozen=True)
class _SpilledBlock:
    """A range of bytes in a spill file of this process."""

    file: _SpillFile
    start: int
    size: int

    def fetch(self) -> pa.Table:
        return _deserialize(self.file.read(self.start, self.size))


@dataclass(frozen=True)
class _SharedBlock:
    """A range of bytes in a file on shared storage."""

    location: Location
    start: int
    size: int

    def fetch(self) -> pa.Table:
        return _deserialize(files.read_range(self.location, self.start, self.size))


def _serialize(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _deserialize(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


class _SpillFile:
    """A file that threads append to. It has no name, so it is gone however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None  # made by the first append, since most logs need none

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def append(self, content: pa.Buffer | np.ndarray) -> int:
        """Returns the offset at which the content starts."""
        with self._lock:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                start = self._file.tell()
                unwritten = memoryview(content).cast("B")  # type: ignore[arg-type]
                while unwritten:
                    written = self._file.write(unwritten)
                    unwritten = unwritten[written:]
            except OSError as error:
                raise UserError(f"Cannot put working files in {self._folder}: {error}") from error
            return start

    def read(self, start: int, size: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), size, start)

    def mapped(self) -> pa.Buffer:
        assert self._file is not None
        return pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


def concatenate(tables: Iterable[pa.Table], folder: Path | None) -> pa.Table:
    """Tables without nulls as one, whose columns are contiguous. A large one is mapped from disk."""
    remaining = iter(tables)
    held: deque[pa.Table] = deque()
    held_bytes = 0
    for table in remaining:
        held.append(table)
        held_bytes += table.nbytes
        if held_bytes > IN_MEMORY:
            break
    if held_bytes <= IN_MEMORY:
        return pa.concat_tables(held).combine_chunks()

    columns = {field.name: _SpilledColumn(field.type, folder) for field in held[0].schema}
    released = (held.popleft() for _ in range(len(held)))  # each is freed once it is written
    for table in itertools.chain(released, remaining):
        for name, column in columns.items():
            for chunk in table[name].chunks:
                column.append(chunk)
    return pa.table({name: column.mapped() for name, column in columns.items()})


class _SpilledColumn:
    """An Arrow array of fixed-width values or of text, whose buffers are built in spill files."""

    def __init__(self, dtype: pa.DataType, folder: Path | None) -> None:
        self._dtype = dtype
        self._length = 0
        self._values = _SpillFile(folder)
        self._text_offsets: _SpillFile | None = None
        if dtype == pa.large_string():
            self._text_offsets = _SpillFile(folder)
            self._text_offsets.append(np.zeros(1, np.int64))

    def append(self, array: pa.Array) -> None:
        if not len(array):
            return
        self._length += len(array)
        if self._text_offsets is None:
            self._values.append(value_bytes(array))
            return
        _, offset_buffer, text = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[array.offset :][: len(array) + 1]
        start = self._values.append(text[offsets[0] : offsets[-1]])
        self._text_offsets.append(offsets[1:] - offsets[0] + start)

    def mapped(self) -> pa.Array:
        buffers = [None]  # no validity bitmap
        if self._text_offsets is not None:
            buffers.append(self._text_offsets.mapped())
        buffers.append(self._values.mapped())
        return pa.Array.from_buffers(self._dtype, self._length, buffers)


def value_bytes(array: pa.Array) -> pa.Buffer:
    """The bytes of an array of fixed-width values, without a copy."""
    width = array.type.byte_width
    return array.buffers()[1].slice(array.offset * width, len(array) * width)
