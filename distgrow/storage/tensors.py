"""Safetensors files with checksums.

A long table is stored in pieces, each a file with a range of its rows. So no process needs room for a second
copy, and any number of workers can read what another number wrote.
"""

from __future__ import annotations

import itertools
import json
import mmap
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from distgrow.errors import Damaged, UserError
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import rows_manifest

PIECE_BYTES = 32 << 20
Checksums = dict[str, int]  # CRC-32 by file name
_PIECE_NAME = re.compile(r"rows-(?P<start>\d+)-(?P<stop>\d+)\.safetensors")
_HEADER_START = 8  # a file begins with the length of its JSON header, in this many bytes
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def _checksum(path: Path) -> int:
    value = 0
    buffer = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            value = zlib.crc32(buffer[:size], value)
    return value


def write(location: Location, tensors: Mapping[str, Tensor | np.ndarray]) -> Checksums:
    """Write arrays, or tensors on any device, atomically."""
    on_host = {name: torch.as_tensor(x).cpu().contiguous() for name, x in tensors.items()}
    with files.atomic(location) as draft:
        try:
            safetensors.torch.save_file(on_host, draft)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(draft.parent.stat().st_mode & 0o666)  # safetensors would leave it to its owner alone
        return {location.name: _checksum(draft)}


class Mapped(dict[str, Tensor]):
    """A file's tensors by name, which are read from disk as they are used. Changes to them stay in memory.

    `private` is as for `files.fetched`.
    """

    def __init__(self, location: Location, checksums: Checksums | None = None, private: bool = False) -> None:
        try:
            with (
                files.fetched(location, private) as path,
                safetensors.safe_open(path, "np"),  # which validates the header
                path.open("rb") as file,
            ):
                if checksums and checksums[location.name] != _checksum(path):
                    raise safetensors.SafetensorError("its checksum differs")
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise Damaged(f"{location} is missing or damaged ({error}).") from error

        # The library keeps its own map to itself, and so could not `release` the pages.
        header_stop = _HEADER_START + int.from_bytes(self._map[:_HEADER_START], "little")
        header = json.loads(self._map[_HEADER_START:header_stop])
        content = torch.frombuffer(self._map, dtype=torch.uint8)[header_stop:]
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            self[name] = content[start:stop].view(_DTYPES[entry["dtype"]]).view(entry["shape"])

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.items()}

    def release(self) -> None:
        """Hand the pages that were read back to the page cache."""
        self._map.madvise(mmap.MADV_DONTNEED)


def fill(tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Copy into each of the tensors the stored one of its name."""
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:  # `copy_` would broadcast in silence
            found = list(stored[name].shape) if name in stored else "missing"
            raise UserError(
                f"The stored weights do not fit the model: {name} is {found} there "
                f"and {list(tensor.shape)} here. Was the encoder's class changed?"
            )
        tensor.copy_(stored[name])


def piece(folder: Location, start: int, stop: int) -> Location:
    """The file that has the rows from `start` up to `stop`."""
    return folder / f"rows-{start}-{stop}.safetensors"


def record_of(written: list[Checksums]) -> dict[str, Any]:
    """A manifest's entries for the files that each worker wrote: `checksums`, and the pieces' offsets."""
    checksums = {name: value for of_worker in written for name, value in of_worker.items()}
    stops = [int(match["stop"]) for match in map(_PIECE_NAME.fullmatch, checksums) if match]
    return {"cuts": [0, *sorted(stops)], "checksums": checksums}


def pieces(
    folder: Location, record: Mapping[str, Any], start: int, stop: int, private: bool = False
) -> Iterator[tuple[int, int, Mapped]]:
    """The pieces that hold any of the rows from `start` up to `stop`, each with its own start and stop."""
    for piece_start, piece_stop in itertools.pairwise(record["cuts"]):
        if max(piece_start, start) < min(piece_stop, stop):
            stored = Mapped(piece(folder, piece_start, piece_stop), record["checksums"], private)
            yield piece_start, piece_stop, stored


def write_rows(folder: Location, first_row: int, tensors: Mapping[str, Tensor]) -> Checksums:
    """Write tensors of equal length in pieces, as the table's rows from `first_row` on."""
    rows = len(next(iter(tensors.values())))
    total_bytes = sum(x.nbytes for x in tensors.values())
    rows_per_piece = max(1, PIECE_BYTES * rows // max(1, total_bytes))
    written: Checksums = {}
    for start in range(0, rows, rows_per_piece):
        stop = min(rows, start + rows_per_piece)
        location = piece(folder, first_row + start, first_row + stop)
        written |= write(location, {name: x[start:stop] for name, x in tensors.items()})
    return written


def read_rows(
    folder: Location, record: Mapping[str, Any], start: int, stop: int
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """The rows from `start` up to `stop`, a piece at a time, each with the number of its first row."""
    for piece_start, piece_stop, stored in pieces(folder, record, start, stop):
        first_row = max(piece_start, start)
        wanted = slice(first_row - piece_start, min(piece_stop, stop) - piece_start)
        yield first_row, {name: x[wanted] for name, x in stored.items()}


def is_whole(folder: Location, manifest: str) -> bool:
    """Whether a folder has this manifest, and every file that it lists with the right checksum."""
    try:
        checksums = rows_manifest(folder / manifest)["checksums"]
        for name in checksums:
            Mapped(folder / name, checksums)
    except Damaged:
        return False
    return True
