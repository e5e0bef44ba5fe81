"""Write recommendations as they come, in the format that the file's ending names."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.spreadsheets import CsvWriter

_WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": CsvWriter}


def check_name(path: files.Location) -> str:
    """Refuse a name that no writer serves. Returns its ending."""
    ending = Path(path.name).suffix.lower()
    if ending not in _WRITERS or path.is_dir():
        raise UserError(f"--out must be a file whose name ends in {' or '.join(_WRITERS)}, not {path}.")
    return ending


def write(tables: Iterator[pa.Table], path: files.Location) -> int:
    """Write one table or more, and return the number of rows. A failure leaves an earlier file intact."""
    ending = check_name(path)
    first = next(tables)
    rows = 0
    with files.atomic(path) as draft, _WRITERS[ending](str(draft), first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            rows += len(table)
    return rows
