"""One reader for each kind of file or table. A reader lists its fields, and gives some of them in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from distgrow.data.columns import Field

SAMPLE_ROWS = 1 << 16


@dataclass(frozen=True)
class Batch:
    """Some rows, with the top-level column of each field that was asked for."""

    columns: list[pa.ChunkedArray]
    malformed: int = 0  # lines that are no row
    problem: str = ""  # what is wrong with the first of them
    headers: int = 0  # lines that repeat the header


class Reader(Protocol):
    fields: list[Field]

    def batches(self, places: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        """At least one batch of these fields. With `sample`, the first is small and starts the whole file."""
