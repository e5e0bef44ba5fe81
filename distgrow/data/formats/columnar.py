"""Parquet files, Arrow and Feather files, and tables in memory."""

import re
from collections.abc import Hashable, Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from distgrow.data import columns, nested, sources
from distgrow.data.clocks import beyond_nanoseconds
from distgrow.data.columns import Field, Wanted
from distgrow.data.formats import SAMPLE_ROWS, Batch, top_level_names
from distgrow.data.id_values import UNTYPED
from distgrow.data.sources import Frame, Source
from distgrow.errors import UserError

_PARTITION_FOLDER = r"([^/=]+)=([^/]*)(?=/)"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class ParquetReader:
    """A reader of a Parquet file's row groups.

    Folders named `key=value` on the file's path are columns too, as Hive and Spark write partitions.
    """

    def __init__(self, source: Source, wanted: Wanted) -> None:
        self._source = source
        with source.open() as file:
            self._metadata = pyarrow.parquet.read_metadata(file)
        stored_fields = nested.fields_of(self._metadata.schema.to_arrow_schema())
        self._partition_values = _partition_values(source.name, stored_fields, wanted)
        self.fields = stored_fields + [Field((key,)) for key in self._partition_values]

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        names = top_level_names(self.fields, indices)
        stored = [name for name in dict.fromkeys(names) if name not in self._partition_values]
        for table in self._tables(stored, sample):
            for key in set(names) - set(stored):
                value = pa.scalar(self._partition_values[key], UNTYPED)
                table = table.append_column(key, pa.repeat(value, len(table)))
            yield Batch([table[name] for name in names])

    def _tables(self, names: list[str], sample: bool) -> Iterator[pa.Table]:
        in_nanoseconds = self._read(names, sample, "ns")
        if all(column.physical_type != "INT96" for column in self._metadata.schema):
            yield from in_nanoseconds
            return
        # As nanoseconds, Spark's INT96 times wrap around outside the years 1678 to 2261.
        in_microseconds = self._read(names, sample, "us")
        for fine, coarse in zip(in_nanoseconds, in_microseconds, strict=True):
            leaves = [leaf for column in coarse.columns for leaf in nested.leaves(column)]
            yield coarse if any(map(beyond_nanoseconds, leaves)) else fine

    def _read(self, names: list[str], sample: bool, int96_unit: str) -> Iterator[pa.Table]:
        with self._source.open() as file:
            parquet = pyarrow.parquet.ParquetFile(
                file, buffer_size=4 << 20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
            )
            row_groups = range(parquet.num_row_groups) if sample else self._source.row_groups
            rows = SAMPLE_ROWS if sample else sources.CHUNK_ROWS
            if row_groups:
                yield from map(pa.table, parquet.iter_batches(rows, row_groups, names))
            yield parquet.schema_arrow.empty_table().select(names)


def _partition_values(path: str, stored: list[Field], wanted: Wanted) -> dict[str, bytes]:
    """The `key=value` folders on a path. A stored column wins over one with its name, or its role."""
    if columns.REST in wanted.roles or len(stored) == len(wanted.roles) == 1:
        return {}
    stored_names = [field.name for field in stored]
    stored_roles = {
        role: given for role, given in wanted.roles.items() if columns.matches(stored_names, role, given)
    }
    values = {}
    for key, value in re.findall(_PARTITION_FOLDER, path):
        has_stored_name = any(key == field.path[0] for field in stored)
        has_stored_role = any(columns.matches([key], role, given) for role, given in stored_roles.items())
        if not (has_stored_name or has_stored_role):
            values[key] = unquote(value).replace(_HIVE_NULL, "").encode()
    return values


class ArrowReader:
    """A reader of Arrow's file format, which is Feather 2, and of its stream format."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.fields = nested.fields_of(next(self._tables()).schema)

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        for table in self._tables():
            yield from _in_batches(table, top_level_names(self.fields, indices))

    def _tables(self) -> Iterator[pa.Table]:
        """An empty table with the schema, and then the file's record batches."""
        with self._source.open() as file:
            if self._source.first_bytes().startswith(sources.ARROW_FILE_MAGIC):
                reader = pa.ipc.open_file(file)
                record_batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pa.ipc.open_stream(file)
                record_batches = reader
            yield reader.schema.empty_table()
            yield from map(pa.table, record_batches)


class FrameReader:
    """A reader of an Arrow table, or a pandas or Polars frame. Only the wanted columns are converted."""

    def __init__(self, frame: Frame) -> None:
        is_lazy = hasattr(frame, "collect_schema") and hasattr(frame, "collect")
        if is_lazy:
            frame = frame.collect()
        if not hasattr(frame, "columns"):
            raise UserError(f"A log is a path, an Arrow table or a data frame, not {type(frame).__name__}.")
        self._frame = frame
        keys = list(getattr(frame, "column_names", frame.columns))  # pandas allows keys that are no text
        self._key_by_name = {str(key): key for key in keys}
        self.fields = nested.fields_of([pa.field(str(key), self._type_of(key)) for key in keys])

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        names = top_level_names(self.fields, indices)
        rows = slice(SAMPLE_ROWS if sample else None)
        try:
            table = pa.table({name: self._to_arrow(self._key_by_name[name], rows) for name in names})
        except (pa.ArrowException, OverflowError) as error:
            raise UserError(f"A column of the table mixes types: {error}") from error
        yield from _in_batches(table, names)

    def _to_arrow(self, key: Hashable, rows: slice) -> pa.ChunkedArray:
        column = self._frame[key][rows]
        if hasattr(column, "to_arrow"):
            column = column.to_arrow()
        return pa.table({"column": column}).column(0)

    def _type_of(self, key: Hashable) -> pa.DataType:
        try:
            return self._to_arrow(key, slice(1000)).type
        except (pa.ArrowException, TypeError, ValueError, KeyError, OverflowError):
            return pa.null()  # the error matters only if the column is wanted


def _in_batches(table: pa.Table, names: list[str]) -> Iterator[Batch]:
    for rows in sources.row_chunks(len(table)):
        yield Batch([table[name][rows] for name in names])
