"""Delimited text, parsed by DuckDB a block at a time. Every line is a row, blank, or counted as malformed."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.columns import Field, Wanted
from distgrow.data.formats import Batch, header, lines, quotes
from distgrow.data.id_values import UNTYPED
from distgrow.data.sources import Source
from distgrow.errors import UserError
from distgrow.host_memory import nameless_file, path_of

MAX_HEADER_BYTES = 1 << 20
DUCKDB_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,  # it would download them
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,  # every block has the same path
    "temp_directory": "",
    "arrow_large_buffer_size": True,
}


@contextmanager
def _parser(
    layout: header.Layout, indices: Sequence[int]
) -> Iterator[Callable[[bytes | pa.Buffer], pa.Table]]:
    """A function from a block to its rows. It leaves malformed ones out, for the caller to count."""
    quote = '"' if quotes.has_quotes(layout.separator) else ""
    with duckdb.connect(config=DUCKDB_CONFIG) as connection, nameless_file(lines.BLOCK_BYTES) as file:

        def parse(text: bytes | pa.Buffer) -> pa.Table:
            file.seek(0)
            file.truncate(file.write(text))
            rows = connection.read_csv(
                str(path_of(file)),
                auto_detect=False,
                header=False,
                sep=layout.separator,
                quotechar=quote,
                escapechar=quote,
                columns={f"c{index}": "VARCHAR" for index in range(len(layout.names))},
                ignore_errors=True,
                max_line_size=lines.MAX_LINE_BYTES,
                buffer_size=lines.MAX_LINE_BYTES,
            )
            return rows.select(*(f"c{index}" for index in indices)).to_arrow_table()

        yield parse


class TextReader:
    """A reader of CSV, TSV and the like. All its columns are `UNTYPED`."""

    def __init__(self, source: Source, first_block: bytes, wanted: Wanted) -> None:
        if first_block.index(b"\n") > MAX_HEADER_BYTES:
            raise UserError(f"The first line of {source.name} is longer than {MAX_HEADER_BYTES >> 20} MiB.")
        self._source = source
        self._layout = header.find(first_block, wanted, source.name)
        self.fields = [Field((name,)) for name in self._layout.names]

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        """The next block is parsed while the caller works on this one."""
        with closing(self._batches(indices)) as batches, ThreadPoolExecutor(1) as thread:
            batch = next(batches, None)
            while batch is not None:
                if sample:  # one batch is enough
                    yield batch
                    return
                ahead = thread.submit(next, batches, None)
                yield batch
                batch = ahead.result()

    def _batches(self, indices: Sequence[int]) -> Generator[Batch, None, None]:
        grammar = quotes.Grammar(self._layout.separator, len(self.fields), indices)
        blocks = lines.blocks(self._source)
        *above_rows, first_block = next(blocks).split(b"\n", self._layout.first_row)
        line = len(above_rows) + 1  # the number of the next block's first
        rest = b""
        problem = ""
        was_clean = True  # whether every line of the last block was a row
        with closing(blocks), _parser(self._layout, indices) as parse:
            for block in itertools.chain([first_block], blocks, [None]):
                is_last = block is None
                if is_last and not rest:
                    break
                text = rest + (block or b"")
                line_count = lines.count(text)
                if was_clean and not rest:  # the fast path: parse it as it is
                    table = parse(text)
                    if len(table) == line_count:
                        yield self._without_headers(table, indices)
                        line += line_count
                        continue

                records = grammar.records(text, is_last)
                rest = records.rest
                table = parse(records.joined())
                was_clean = len(table) == line_count
                malformed = int(records.is_start.sum()) - len(table)
                if malformed and not problem:
                    problem = self._problem(records, line)
                yield replace(self._without_headers(table, indices), malformed=malformed, problem=problem)
                line += len(records.text)
            yield self._above_header(above_rows[:-1], indices)

    def _without_headers(self, table: pa.Table, indices: Sequence[int]) -> Batch:
        """The rows that are no copy of the header, which files that were joined end to end repeat."""
        repeated = pc.equal(table.column(0), self._layout.names[indices[0]])
        count = 0
        if self._layout.first_row and pc.any(repeated).as_py():
            for column, index in zip(table.columns, indices, strict=True):
                repeated = pc.and_(repeated, pc.equal(column, self._layout.names[index]))
            kept = table.filter(pc.invert(repeated.fill_null(False)))
            count = len(table) - len(kept)
            table = kept
        return Batch([column.cast(UNTYPED) for column in table.columns], headers=count)

    def _above_header(self, above: list[bytes], indices: Sequence[int]) -> Batch:
        """An empty batch for the lines above the header. A title is passed over, but a row is malformed."""
        malformed = 0
        for line in above:
            row = header.split(line.decode(), self._layout.separator)
            if len(row) == len(self.fields) > 1 and all(row[index] for index in indices):
                malformed += 1
        nothing = [pa.chunked_array([], UNTYPED) for _ in indices]
        return Batch(nothing, malformed, "a line above the header looks like a row" if malformed else "")

    def _problem(self, records: quotes.Records, first_line: int) -> str:
        """What is wrong with a block's first malformed record."""
        expected = len(self.fields)
        is_one_line = records.is_start & np.append(records.is_start[1:], True)
        for number in np.flatnonzero(records.is_start).tolist():
            text = records.text[number].as_py().removesuffix("\n")
            found = len(header.split(text, self._layout.separator))
            if found != expected and (is_one_line[number] or text.count('"') % 2 == 0):
                return f"line {first_line + number:,} has {found} fields and not {expected}: {text[:80]!r}"
        return f"a row has too few or too many fields, or is longer than {lines.MAX_LINE_BYTES >> 20} MiB"
