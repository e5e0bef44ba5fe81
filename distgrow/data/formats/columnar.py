"""Parquet files, Arrow and Feather files, and tables in memory."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from distgrow.data import columns, ids, nested, sources, times
from distgrow.data.arrays import chunk_slices
from distgrow.data.columns import Field, Wanted
from distgrow.data.formats import SAMPLE_ROWS, Batch
from distgrow.data.sources import Source
from distgrow.errors import UserError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class ParquetReader:
    """Folders named `key=value` on the file's path are columns too, as Hive and Spark write them."""

    def __init__(self, source: Source, wanted: Wanted) -> None:
        self._source = source
        with source.opened() as file:
            self._metadata = pyarrow.parquet.read_metadata(file)
        self.fields = nested.fields_of(self._metadata.schema.to_arrow_schema())
        self._folder_values = _folder_values(source.name, self.fields, wanted)
        self.fields += [Field((key,)) for key in self._folder_values]

    def batches(self, places: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        roots = [self.fields[place].path[0] for place in places]
        stored = list(dict.fromkeys(root for root in roots if root not in self._folder_values))
        for table in self._tables(stored, sample):
            for key in set(roots) - set(stored):
                value = pa.scalar(self._folder_values[key], ids.UNTYPED)
                table = table.append_column(key, pa.repeat(value, len(table)))
            yield Batch([table[root] for root in roots])

    def _tables(self, names: list[str], sample: bool) -> Iterator[pa.Table]:
        """Spark's INT96 times wrap around as nanoseconds, outside the years 1678 to 2261."""
        tables = self._read(names, sample, "ns")
        if all(column.physical_type != "INT96" for column in self._metadata.schema):
            yield from tables
            return
        for fine, coarse in zip(tables, self._read(names, sample, "us"), strict=True):
            leaves = (nested.leaves(column) for column in coarse.columns)
            wraps = any(times.beyond_nanoseconds(leaf) for each in leaves for leaf in each)
            yield coarse if wraps else fine

    def _read(self, names: list[str], sample: bool, int96_unit: str) -> Iterator[pa.Table]:
        with self._source.opened() as file:
            parquet = pyarrow.parquet.ParquetFile(
                file, buffer_size=4 << 20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
            )
            groups = range(parquet.num_row_groups) if sample else self._source.groups
            batches = parquet.iter_batches(SAMPLE_ROWS if sample else sources.CHUNK, groups, names)
            yield from map(pa.table, batches if groups else [])
            yield parquet.schema_arrow.empty_table().select(names)


def _folder_values(path: str, own: list[Field], wanted: Wanted) -> dict[str, bytes]:
    """A column of the file itself wins over a folder's name."""
    if columns.REST in wanted.roles or len(own) == len(wanted.roles) == 1:
        return {}
    names = [field.name for field in own]
    filled = {role: given for role, given in wanted.roles.items() if columns.matches(names, role, given)}
    return {
        key: unquote(value).replace(_HIVE_NULL, "").encode()
        for key, value in re.findall(r"([^/=]+)=([^/]*)(?=/)", path)
        if all(key != field.path[0] for field in own)
        and not any(columns.matches([key], role, given) for role, given in filled.items())
    }


class ArrowReader:
    """Arrow's file format, which is Feather 2, or its stream format."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.fields = nested.fields_of(next(self._tables()).schema)

    def batches(self, places: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        for table in self._tables():
            for rows in list(chunk_slices(len(table), sources.CHUNK)) or [slice(0)]:
                yield Batch([table[self.fields[place].path[0]][rows] for place in places])

    def _tables(self) -> Iterator[pa.Table]:
        with self._source.opened() as file:
            if self._source.start().startswith(sources.ARROW_FILE):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(file)
            yield reader.schema.empty_table()
            yield from map(pa.table, batches)


class FrameReader:
    """An Arrow table, or a pandas or Polars frame. Only the wanted columns are converted."""

    def __init__(self, frame: Any) -> None:
        if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):
            frame = frame.collect()
        if not hasattr(frame, "columns"):
            raise UserError(f"A log is a path, an Arrow table or a data frame, not {type(frame).__name__}.")
        self._frame = frame
        keys = list(getattr(frame, "column_names", frame.columns))
        self._keys = {str(key): key for key in keys}
        self.fields = nested.fields_of([pa.field(str(key), self._type_of(key)) for key in keys])

    def _converted(self, key: Any, rows: slice) -> pa.ChunkedArray:
        column = self._frame[key][rows]
        return pa.table({"column": column.to_arrow() if hasattr(column, "to_arrow") else column}).column(0)

    def _type_of(self, key: Any) -> pa.DataType:
        with suppress(pa.ArrowException, TypeError, ValueError, KeyError, OverflowError):
            return self._converted(key, slice(1000)).type
        return pa.null()  # which matters only if the column is wanted

    def batches(self, places: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        roots = [self.fields[place].path[0] for place in places]
        rows = slice(SAMPLE_ROWS if sample else None)
        try:
            table = pa.table({root: self._converted(self._keys[root], rows) for root in roots})
        except (pa.ArrowException, OverflowError) as error:
            raise UserError(f"A column of the table mixes types: {error}") from error
        for rows in list(chunk_slices(len(table), sources.CHUNK)) or [slice(0)]:
            yield Batch([table[root][rows] for root in roots])
