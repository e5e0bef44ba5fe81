"""Read some columns of a log, a chunk at a time, and keep account of the lines that give no row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import columns, ids, nested, sources, time_columns
from distgrow.data.arrays import chunk_slices
from distgrow.data.columns import CLOCK, Field, Wanted
from distgrow.data.formats import SAMPLE_ROWS, Reader, columnar, json_lines, lines
from distgrow.data.sources import Log, Source
from distgrow.errors import UserError

# Why a line gives no row.
MALFORMED = "malformed"
REPEATED_HEADER = "repeated header"
EMPTY_LIST = "empty list"
MOST_MALFORMED = 0.1  # of a file's lines; more mean that its layout was not understood
_FEW = 3  # malformed lines that even a short file may have
_NOTED_NAMES = 200


@dataclass
class Notes:
    """How some rows were read."""

    columns: dict[str, list[str]] = field(default_factory=dict)  # the names of each role's column
    names: list[str] = field(default_factory=list)  # of all the columns
    dropped: Counter[str] = field(default_factory=Counter)
    problem: str = ""  # with the first malformed line
    types: list[str] = field(default_factory=list)  # some of the events' types

    def add(self, other: Notes) -> None:
        for role, names in other.columns.items():
            self.columns[role] = list(dict.fromkeys(self.columns.get(role, []) + names))
        self.names = list(dict.fromkeys(self.names + other.names))[:_NOTED_NAMES]
        self.dropped += other.dropped
        self.problem = self.problem or other.problem
        self.types = list(dict.fromkeys(self.types + other.types))


@dataclass(frozen=True)
class Chunk:
    table: pa.Table  # a column for each role that the source has
    notes: Notes


def chunks(source: Source, wanted: Wanted, explode: bool = True) -> Iterator[Chunk]:
    """At least one chunk. With `explode`, a list gives a row for each of its elements."""
    with sources.reading(source.name):
        reader = _reader(source, wanted)
        places = _places(reader, wanted, source.name)
        whole = Notes()
        rows = 0
        for chunk in _gathered(_batches(reader, places, explode, source.name)):
            whole.add(chunk.notes)
            rows += len(chunk.table)
            yield chunk
    malformed = whole.dropped[MALFORMED]
    if malformed >= max(1, rows) or malformed > max(_FEW, MOST_MALFORMED * (rows + malformed)):
        raise UserError(
            f"Too many lines are malformed: {malformed:,} of {malformed + rows:,}. {whole.problem}."
        )


def _reader(source: Source, wanted: Wanted) -> Reader:
    if source.location is None:
        return columnar.FrameReader(source.table)
    if source.is_delta:
        from distgrow.data.formats.delta import DeltaReader

        return DeltaReader(source)
    if source.groups is not None:
        return columnar.ParquetReader(source, wanted)
    if source.start().startswith((sources.ARROW_FILE, sources.ARROW_STREAM)):
        return columnar.ArrowReader(source)
    with closing(lines.blocks(source)) as blocks:
        first = next(blocks, b"")
    if not first.strip():
        raise UserError(f"{source.name} is empty.")
    if b"\0" in first:
        raise UserError(f"{source.name} is not Parquet, Arrow or text. Save it as CSV UTF-8.")
    endings = PurePosixPath(source.name.lower()).suffixes
    if first.lstrip().startswith(b'{"') or {".json", ".jsonl", ".ndjson"} & set(endings):
        return json_lines.JsonReader(source, first, wanted)
    from distgrow.data.formats.text import TextReader

    return TextReader(source, first, wanted)


def _places(reader: Reader, wanted: Wanted, source: str) -> dict[str, int]:
    def sample(places: list[int]) -> list[pa.ChunkedArray]:
        for batch in reader.batches(places, sample=True):
            if len(batch.columns[0]):
                break
        fields = [reader.fields[place] for place in places]
        return nested.exploded([column[:SAMPLE_ROWS] for column in batch.columns], fields)[0]

    places = columns.choose(reader.fields, wanted, source)
    if "time" in places and columns.is_open("time", reader.fields, wanted):
        return time_columns.refined(reader.fields, places, sample, wanted.time_format, source)
    return places


def _batches(reader: Reader, places: dict[str, int], explode: bool, source: str) -> Iterator[Chunk]:
    fields = [reader.fields[place] for place in places.values()]
    chosen = {role: [field.name] for role, field in zip(places, fields, strict=True)}
    if CLOCK in chosen:
        chosen["time"] = [",".join(chosen["time"] + chosen.pop(CLOCK))]
    names = [field.name for field in reader.fields[:_NOTED_NAMES]]
    for batch in reader.batches(list(places.values())):
        dropped = Counter({MALFORMED: batch.malformed, REPEATED_HEADER: batch.headers})
        if explode:
            values, dropped[EMPTY_LIST] = nested.exploded(batch.columns, fields)
        else:
            values = list(map(nested.member, batch.columns, fields))
        table = pa.table(values, names=list(places))
        _refuse_lists_as_ids(table, fields, source)
        problem = f"In {source}, {batch.problem}" if batch.malformed else ""
        yield Chunk(table, Notes(chosen, names, +dropped, problem))


def _refuse_lists_as_ids(table: pa.Table, fields: Sequence[Field], source: str) -> None:
    for role, each in zip(table.column_names, fields, strict=True):
        if role in ("user", "item") and (each.name.endswith(":token_seq") or ids.are_lists(table[role])):
            raise UserError(
                f"In {source}, the {role} column {each.name!r} holds lists or records, and not ids. "
                "Give a row for each event, or a column of lists in Parquet or JSON Lines."
            )


def _gathered(small: Iterable[Chunk]) -> Iterator[Chunk]:
    """Chunks of about `CHUNK` rows, however small or large a reader's batches are."""
    held: list[pa.Table] = []
    rows = 0
    notes = Notes()
    for chunk in small:
        for some in list(chunk_slices(len(chunk.table), sources.CHUNK)) or [slice(0)]:
            table = chunk.table[some]
            if rows and len(table) and (rows + len(table) > sources.CHUNK or table.schema != held[0].schema):
                yield Chunk(pa.concat_tables(held), notes)
                notes = Notes(notes.columns, notes.names)
                rows = 0
            if not rows:
                held = [table]
            elif len(table):
                held.append(table)
            rows += len(table)
        notes.add(chunk.notes)
    yield Chunk(pa.concat_tables(held), notes)


def whole_chunks(log: Log, wanted: Wanted, explode: bool = True) -> Iterator[pa.Table]:
    """For files that must not lose a line, since nothing would count it."""
    for source in sources.find(log):
        for chunk in chunks(source, wanted, explode):
            if chunk.notes.problem:
                raise UserError(f"{chunk.notes.problem}.")
            yield _without_blank_rows(chunk.table)


def read(log: Log, wanted: Wanted) -> pa.Table:
    """One table in memory, in file order. Where files differ in a column's type, it is untyped."""
    tables = list(whole_chunks(log, wanted))
    if len({tuple(table.column_names) for table in tables}) > 1:
        raise UserError("The files do not all have the same columns.")
    tables = [table for table in tables if len(table)] or tables[:1]
    whole = {}
    for role in tables[0].column_names:
        mixed = len({table[role].type for table in tables}) > 1
        each = [ids.untyped(table[role]) if mixed else table[role] for table in tables]
        whole[role] = pa.chunked_array([chunk for column in each for chunk in column.chunks], each[0].type)
    return pa.table(whole)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as its separators."""
    blank = np.ones(len(table), bool)
    for column in table.columns:
        if column.type in (ids.UNTYPED, pa.string()):
            blank &= pc.equal(pc.binary_length(column), 0).fill_null(True).to_numpy()
        else:
            blank &= column.is_null().to_numpy()
        if not blank.any():
            return table
    return table.filter(~blank)
