"""CSV files that are safe to open in a spreadsheet."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distgrow.messages import logger

# A sign before a plain word, as in `-aB3`, `@ann` or base64, can call nothing, and such ids are common.
_FORMULA = r"^'*\s*(=|[-+@].*[^\pL\pN_.-])"
_BASE64 = r"^\+[A-Za-z0-9+/]{15,}={0,2}$"


class CsvWriter:
    """A CSV writer that puts an apostrophe before text that a spreadsheet would run as a formula.

    Such text gets one even if it starts with some already, so that no two ids merge.
    """

    def __init__(self, path: str | Path, schema: pa.Schema) -> None:
        self._writer = pyarrow.csv.CSVWriter(str(path), schema)
        self._warned = False

    def __enter__(self) -> "CsvWriter":
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.close()

    def write_table(self, table: pa.Table) -> None:
        columns = [self._escaped(column) for column in table.columns]
        self._writer.write_table(pa.table(columns, schema=table.schema))

    def _escaped(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.type not in (pa.string(), pa.large_string()):
            return column
        is_formula = pc.match_substring_regex(column, f"(?s){_FORMULA}")
        if pc.any(is_formula).as_py():
            is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _BASE64))
        if not pc.any(is_formula).as_py():
            return column
        if not self._warned:
            self._warned = True
            logger.warning(
                "A spreadsheet would run text such as %r, so the CSV file has an apostrophe before it. "
                "Parquet keeps it exact.",
                column.filter(is_formula)[0].as_py(),
            )
        return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
