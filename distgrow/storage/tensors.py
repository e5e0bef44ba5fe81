"""Files of tensors, and long runs of rows in pieces, so that no process needs room for a second copy."""

from __future__ import annotations

import itertools
import json
import mmap
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from distgrow.errors import Damaged
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import rows_manifest

PIECE_BYTES = 32 << 20
Checksums = dict[str, int]  # CRC-32 by file name
_KINDS = {
    "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool,
}  # fmt: skip


def _checksum(path: Path) -> int:
    value, block = 0, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            value = zlib.crc32(block[:size], value)
    return value


def write(location: Location, tensors: Mapping[str, Any]) -> Checksums:
    """Tensors on any device, or arrays."""
    with files.atomic(location) as draft:
        try:
            safetensors.torch.save_file(
                {name: torch.as_tensor(x).cpu().contiguous() for name, x in tensors.items()}, draft
            )
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(draft.parent.stat().st_mode & 0o666)  # safetensors would leave it to its owner alone
        return {location.name: _checksum(draft)}


class Mapped(dict[str, Tensor]):
    """A file's tensors, which are read from disk as they are used."""

    def __init__(self, location: Location, checksums: Checksums | None = None, private: bool = False) -> None:
        try:
            with (
                files.fetched(location, private) as path,
                safetensors.safe_open(path, "np"),
                path.open("rb") as file,
            ):
                if checksums and checksums[location.name] != _checksum(path):
                    raise safetensors.SafetensorError("its checksum differs")
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise Damaged(f"{location} is missing or damaged ({error}).") from error
        body = 8 + int.from_bytes(self._map[:8], "little")
        content = torch.frombuffer(self._map, dtype=torch.uint8)[body:]
        for name, entry in json.loads(self._map[8:body]).items():
            self[name] = (
                content[slice(*entry["data_offsets"])].view(_KINDS[entry["dtype"]]).view(entry["shape"])
            )

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.items()}

    def release(self) -> None:
        """Hand the pages that were read back to the page cache."""
        self._map.madvise(mmap.MADV_DONTNEED)


def fill(tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(stored[name])


def piece(folder: Location, low: int, high: int) -> Location:
    return folder / f"rows-{low}-{high}.safetensors"


def record_of(written: list[Checksums]) -> dict[str, Any]:
    """What a manifest holds of the files that each worker wrote."""
    checksums = {name: value for each in written for name, value in each.items()}
    ends = [int(name.split(".")[0].split("-")[2]) for name in checksums if name.startswith("rows-")]
    return {"cuts": [0, *sorted(ends)], "checksums": checksums}


def pieces(
    folder: Location, record: dict[str, Any], low: int, high: int, private: bool = False
) -> Iterator[tuple[int, int, Mapped]]:
    """The pieces that hold any of these rows, each with its own range."""
    for first, last in itertools.pairwise(record["cuts"]):
        if max(first, low) < min(last, high):
            yield first, last, Mapped(piece(folder, first, last), record["checksums"], private)


def write_rows(folder: Location, low: int, tensors: Mapping[str, Tensor]) -> Checksums:
    """Tensors whose first row is row `low`."""
    written: Checksums = {}
    rows = len(next(iter(tensors.values())))
    length = max(1, PIECE_BYTES * rows // max(1, sum(x.nbytes for x in tensors.values())))
    for at in range(0, rows, length):
        parts = {name: x[at : at + length] for name, x in tensors.items()}
        written |= write(piece(folder, low + at, low + min(rows, at + length)), parts)
    return written


def read_rows(
    folder: Location, record: dict[str, Any], low: int, high: int
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """These rows, a piece at a time, each with the number of its first."""
    for first, last, stored in pieces(folder, record, low, high):
        wanted = slice(max(first, low) - first, min(last, high) - first)
        yield max(first, low), {name: x[wanted] for name, x in stored.items()}


def is_whole(folder: Location, manifest: str) -> bool:
    try:
        checksums = rows_manifest(folder / manifest)["checksums"]
        for name in checksums:
            Mapped(folder / name, checksums)
    except Damaged:
        return False
    return True
