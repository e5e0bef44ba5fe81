"""Delimited text: find the header, then let pyarrow read the wanted columns as text."""

import csv
import threading
import weakref
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.csv

from distgrow.data import columns, ids
from distgrow.errors import UserError

LONGEST_LINE = 8 << 20  # bytes
TOO_LONG = "straddl"  # in pyarrow's message about a longer one
_COLONS = "\x1f"  # stands for `::`
_DELIMITERS = ",\t;|" + _COLONS
_HEADER_LINES = 20
_HEADER_BYTES = 1 << 20


def read_text(
    open_file: Callable[[], pa.NativeFile], wanted: columns.Wanted, source: str
) -> Iterator[pa.Table]:
    """The wanted columns, named by their roles, a block at a time."""
    with open_file() as stream:
        head = stream.read(_HEADER_BYTES)
    if b"\0" in head:
        raise UserError(f"{source} is neither Parquet nor UTF-8 text. Save it as CSV UTF-8.")
    lines = [line.decode("utf-8-sig", errors="replace") for line in head.splitlines()[:_HEADER_LINES]]
    if not any(line.strip() for line in lines):
        raise UserError(f"{source} is empty.")
    if len(head) == _HEADER_BYTES and len(lines) == 1:
        raise UserError(f"The first line of {source} is longer than {_HEADER_BYTES >> 20} MiB.")
    start, delimiter, names = _layout(lines, wanted)
    places = columns.choose(names, wanted, source)
    has_header = any(
        columns.matches([names[place]], role, None if columns.by_position(wanted[role]) else wanted[role])
        for role, place in places.items()
        if role in wanted
    )
    kept = {str(place): role for role, place in places.items()}
    notes = columns.noted(names if has_header else [f"column {n + 1}" for n in range(len(names))], places)
    options = (
        pyarrow.csv.ReadOptions(
            column_names=[str(place) for place in range(len(names))], skip_rows=start, block_size=LONGEST_LINE
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=list(kept),
            column_types={
                name: pa.string() if role == "time" else ids.UNTYPED for name, role in kept.items()
            },
        ),
    )
    with open_file() as stream:
        for number, block in enumerate(_blocks(stream, delimiter, *options)):
            table = block.slice(int(has_header and number == 1)).rename_columns(kept)
            yield table if number else table.replace_schema_metadata(notes)


def _blocks(
    stream: pa.NativeFile, delimiter: str, read: pyarrow.csv.ReadOptions, convert: pyarrow.csv.ConvertOptions
) -> Iterator[pa.Table]:
    """An empty table, and then the rows.

    One of pyarrow's threads lets go of the callback, and if Python has begun to exit by then, it aborts.
    """

    def on_invalid(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(_DELIMITERS + " ") else "skip"

    released = threading.Event()
    weakref.finalize(on_invalid, released.set)
    try:
        blocks = pyarrow.csv.open_csv(
            pa.TransformInputStream(stream, _Colons()) if delimiter == _COLONS else stream,
            read,
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=delimiter != _COLONS and '"',
                newlines_in_values=True,
                invalid_row_handler=on_invalid,
            ),
            convert,
        )
        yield blocks.schema.empty_table()
        yield from map(pa.table, blocks)
    finally:
        blocks = None
        del on_invalid
        released.wait(1)


class _Colons:
    """pyarrow takes a delimiter of one byte, so `::` is turned into one on the way."""

    def __init__(self) -> None:
        self._held = b""

    def __call__(self, block: pa.Buffer) -> bytes:
        text = (self._held + block.to_pybytes()).replace(b"::", _COLONS.encode())
        self._held = b":" if len(block) and text.endswith(b":") else b""
        return text[: len(text) - len(self._held)]


def _fields(line: str, delimiter: str) -> list[str]:
    if delimiter == _COLONS:
        return line.split("::")
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))


def _layout(lines: list[str], wanted: columns.Wanted) -> tuple[int, str, list[str]]:
    """The line where the table starts, its delimiter and its fields.

    That is the reading that names the most wanted columns, so a title above the header is passed over.
    Without a header it is the first of the widest lines.
    """

    def fit(reading: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = reading[2]
        named = sum(
            bool(columns.matches(names, role, None if columns.by_position(given) else given))
            for role, given in wanted.items()
        )
        return named, 0 if named else len(names)

    readings = [
        (number, delimiter, _fields(line, delimiter))
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if line.strip(_DELIMITERS + " ")
    ]
    best = max(readings, key=fit, default=(0, ",", []))
    return max((r for r in readings if r[0] == best[0]), key=lambda r: (fit(r), len(r[2])), default=best)
