"""Delta tables, through their own library, which knows the files and rows that have been deleted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from distgrow.data import nested
from distgrow.data.formats import Batch, top_level_names
from distgrow.data.sources import Source
from distgrow.errors import UserError
from distgrow.storage.remote import Remote

try:
    import deltalake
except ImportError:
    raise UserError(
        "The log is a Delta table, which needs the `delta` extra. "
        "In distgrow's folder, run: pip install '.[delta]'"
    ) from None


class DeltaReader:
    """A reader of the latest version of a Delta table."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        options = _storage_options(source.location) if isinstance(source.location, Remote) else None
        with self._reading():
            self._table = deltalake.DeltaTable(str(source.location), storage_options=options)
            schema = pa.schema(self._table.schema().to_arrow())
        self.fields = nested.fields_of(schema)

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        names = top_level_names(self.fields, indices)
        # With several partitions, the order of the rows would differ from one reading to the next.
        one_partition = {"datafusion.execution.target_partitions": "1"}
        with self._reading():
            scan = self._table.scan(list(dict.fromkeys(names)), session_config=one_partition)
            record_batches = pa.RecordBatchReader.from_stream(scan)
            empty = record_batches.schema.empty_table()
            yield Batch([empty[name] for name in names])
            for table in map(pa.table, record_batches):
                yield Batch([table[name] for name in names])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except deltalake.exceptions.DeltaError as error:
            raise UserError(f"Cannot read the Delta table {self._name}: {str(error)[:500]}") from error


def _storage_options(location: Remote) -> dict[str, str]:
    """The library has a client of its own, which reads the environment but not pyarrow's URIs."""
    if location.has_secrets:
        raise UserError(
            f"{location} is a Delta table. Give its credentials and options in the environment, not the URI."
        )
    return {"allow_http": "true"}  # only an endpoint that the user names can be plain HTTP
