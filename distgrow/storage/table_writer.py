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
    """Returns its ending."""
    if (ending := Path(path.name).suffix.lower()) not in _WRITERS or path.is_dir():
        raise UserError(f"--out must be a file whose name ends in {' or '.join(_WRITERS)}, not {path}.")
    return ending


def write(tables: Iterator[pa.Table], path: files.Location) -> int:
    """Returns the number of rows. A failure leaves any earlier file of that name as it was."""
    ending = check_name(path)
    first, rows = next(tables), 0
    with files.atomic(path) as draft, _WRITERS[ending](str(draft), first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            rows += len(table)
    return rows
