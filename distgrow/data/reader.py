"""Read some columns of a log, a chunk at a time, and keep account of the lines that give no row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import columns, id_values, nested, sources, time_columns
from distgrow.data.columns import TIME_OF_DAY, Field, Wanted
from distgrow.data.formats import SAMPLE_ROWS, Reader, columnar, json_lines, lines
from distgrow.data.sources import Log, Source
from distgrow.errors import UserError

# Why a line gives no row.
MALFORMED = "malformed"
REPEATED_HEADER = "repeated header"
EMPTY_LIST = "empty list"

MAX_MALFORMED_SHARE = 0.1  # of a file's lines; more mean that its layout was not understood
_TOLERATED_MALFORMED = 3  # lines, however short the file
_NOTED_NAMES = 200
_JSON_ENDINGS = {".json", ".jsonl", ".ndjson"}


@dataclass
class Notes:
    """A record of how some rows were read."""

    columns: dict[str, list[str]] = field(default_factory=dict)  # the names of each role's column
    names: list[str] = field(default_factory=list)  # of all the columns
    dropped: Counter[str] = field(default_factory=Counter)  # lines that gave no row, by reason
    problem: str = ""  # what is wrong with the first malformed line
    types: list[str] = field(default_factory=list)  # some of the events' types

    def add(self, other: Notes) -> None:
        """Take in the notes of later rows."""
        for role, names in other.columns.items():
            self.columns[role] = _without_repeats(self.columns.get(role, []) + names)
        self.names = _without_repeats(self.names + other.names)[:_NOTED_NAMES]
        self.dropped += other.dropped
        self.problem = self.problem or other.problem
        self.types = _without_repeats(self.types + other.types)


def _without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source, and how they were read."""

    table: pa.Table  # a column for each role that the source has
    notes: Notes


def chunks(source: Source, wanted: Wanted, explode: bool = True) -> Iterator[Chunk]:
    """A source in one chunk or more. With `explode`, a list gives a row for each of its elements."""
    all_notes = Notes()
    rows = 0
    with sources.reading(source.name):
        reader = _reader_for(source, wanted)
        chosen = _choose_fields(reader, wanted, source.name)
        for chunk in _rechunked(_batches(reader, chosen, explode, source.name)):
            all_notes.add(chunk.notes)
            rows += len(chunk.table)
            yield chunk
    _check_malformed(all_notes, rows)


def strict_chunks(log: Log, wanted: Wanted, explode: bool = True) -> Iterator[pa.Table]:
    """The chunks of a log that must have no malformed line, since nothing would count it."""
    for source in sources.find(log):
        for chunk in chunks(source, wanted, explode):
            if chunk.notes.problem:
                raise UserError(f"{chunk.notes.problem}.")
            yield _without_blank_rows(chunk.table)


def read(log: Log, wanted: Wanted) -> pa.Table:
    """The `strict_chunks` as one table in memory."""
    return concatenate(list(strict_chunks(log, wanted)))


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """Chunks as one table. Where files differ in a column's type, it is untyped."""
    if len({tuple(table.column_names) for table in tables}) > 1:
        raise UserError("The files do not all have the same columns.")
    tables = [table for table in tables if len(table)] or tables[:1]
    joined = {}
    for role in tables[0].column_names:
        parts = [table[role] for table in tables]
        if len({part.type for part in parts}) > 1:
            parts = [id_values.untyped(part) for part in parts]
        joined[role] = pa.chunked_array([array for part in parts for array in part.chunks], parts[0].type)
    return pa.table(joined)


def _reader_for(source: Source, wanted: Wanted) -> Reader:
    # Two readers are imported late: Delta's library is optional, and DuckDB is slow to load.
    if source.location is None:
        return columnar.FrameReader(source.frame)
    if source.is_delta:
        from distgrow.data.formats.delta import DeltaReader

        return DeltaReader(source)
    if source.row_groups is not None:
        return columnar.ParquetReader(source, wanted)
    if source.first_bytes().startswith((sources.ARROW_FILE_MAGIC, sources.ARROW_STREAM_MAGIC)):
        return columnar.ArrowReader(source)

    with closing(lines.blocks(source)) as blocks:
        first_block = next(blocks, b"")
    if not first_block.strip():
        raise UserError(f"{source.name} is empty.")
    if b"\0" in first_block:
        raise UserError(f"{source.name} is not Parquet, Arrow or text. Save it as CSV UTF-8.")
    endings = PurePosixPath(source.name.lower()).suffixes
    if first_block.lstrip().startswith(b'{"') or _JSON_ENDINGS.intersection(endings):
        return json_lines.JsonReader(source, first_block, wanted)
    from distgrow.data.formats.text import TextReader

    return TextReader(source, first_block, wanted)


def _choose_fields(reader: Reader, wanted: Wanted, source: str) -> dict[str, int]:
    """Each role's index among the reader's fields."""
    chosen = columns.choose(reader.fields, wanted, source)
    if "time" in chosen and columns.is_unnamed("time", reader.fields, wanted):
        return time_columns.refined(
            reader.fields, chosen, partial(_sample, reader), wanted.time_format, source
        )
    return chosen


def _sample(reader: Reader, indices: list[int]) -> list[pa.ChunkedArray]:
    """The first rows of some fields."""
    for batch in reader.batches(indices, sample=True):
        if len(batch.columns[0]):
            break
    fields = [reader.fields[index] for index in indices]
    values, _ = nested.exploded([column[:SAMPLE_ROWS] for column in batch.columns], fields)
    return values


def _batches(reader: Reader, chosen: dict[str, int], explode: bool, source: str) -> Iterator[Chunk]:
    """The reader's batches, of whatever size, with a column for each role."""
    fields = [reader.fields[index] for index in chosen.values()]
    names_by_role = {role: [reader.fields[index].name] for role, index in chosen.items()}
    if TIME_OF_DAY in names_by_role:
        names_by_role["time"] = [",".join(names_by_role["time"] + names_by_role.pop(TIME_OF_DAY))]
    all_names = [each.name for each in reader.fields[:_NOTED_NAMES]]

    for batch in reader.batches(list(chosen.values())):
        dropped = Counter({MALFORMED: batch.malformed, REPEATED_HEADER: batch.headers})
        if explode:
            values, empty_lists = nested.exploded(batch.columns, fields)
            dropped[EMPTY_LIST] = empty_lists
        else:
            values = list(map(nested.member, batch.columns, fields))
        table = pa.table(values, names=list(chosen))
        _refuse_lists_as_ids(table, fields, source)
        problem = f"In {source}, {batch.problem}" if batch.malformed else ""
        yield Chunk(table, Notes(names_by_role, all_names, +dropped, problem))  # `+` drops the zeros


def _rechunked(batches: Iterable[Chunk]) -> Iterator[Chunk]:
    """Chunks of up to `CHUNK_ROWS` rows and of one schema, however small or large the batches are."""
    held: list[pa.Table] = []
    held_rows = 0
    notes = Notes()
    for batch in batches:
        for rows in sources.row_chunks(len(batch.table)):
            table = batch.table[rows]
            if not held_rows:
                held = [table]  # an empty table only stands in until there are rows
            elif not len(table):
                continue
            elif held_rows + len(table) <= sources.CHUNK_ROWS and table.schema == held[0].schema:
                held.append(table)
            else:
                yield Chunk(pa.concat_tables(held), notes)
                notes = Notes(notes.columns, notes.names)
                held = [table]
                held_rows = 0
            held_rows += len(table)
        notes.add(batch.notes)
    yield Chunk(pa.concat_tables(held), notes)


def _check_malformed(notes: Notes, rows: int) -> None:
    malformed = notes.dropped[MALFORMED]
    all_lines = rows + malformed
    is_half = malformed >= max(1, rows)
    if is_half or malformed > max(_TOLERATED_MALFORMED, MAX_MALFORMED_SHARE * all_lines):
        raise UserError(f"Too many lines are malformed: {malformed:,} of {all_lines:,}. {notes.problem}.")


def _refuse_lists_as_ids(table: pa.Table, fields: Sequence[Field], source: str) -> None:
    for role, each in zip(table.column_names, fields, strict=True):
        if role not in ("user", "item"):
            continue
        if each.name.endswith(":token_seq") or id_values.are_lists(table[role]):
            raise UserError(
                f"In {source}, the {role} column {each.name!r} holds lists or records, and not ids. "
                "Give a row for each event, or a column of lists in Parquet or JSON Lines."
            )


def _without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as its separators."""
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        if column.type in (id_values.UNTYPED, pa.string()):
            is_blank &= pc.equal(pc.binary_length(column), 0).fill_null(True).to_numpy()
        else:
            is_blank &= column.is_null().to_numpy()
        if not is_blank.any():
            return table
    return table.filter(~is_blank)
