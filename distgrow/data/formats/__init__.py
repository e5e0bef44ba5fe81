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
    """A source of rows in one format."""

    fields: list[Field]

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        """At least one batch of the fields at these indices.

        With `sample`, the first batch is small and starts the whole file.
        """


def top_level_names(fields: Sequence[Field], indices: Sequence[int]) -> list[str]:
    """The name of the column that each of these fields lies in."""
    return [fields[index].path[0] for index in indices]
