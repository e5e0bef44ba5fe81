"""Delimited text, parsed by DuckDB a block at a time. Every line is a row, blank, or counted as malformed."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import ids
from distgrow.data.columns import Field, Wanted
from distgrow.data.formats import Batch, header, lines, quotes
from distgrow.data.sources import Source
from distgrow.errors import UserError
from distgrow.host_memory import nameless_file, path_of

LONGEST_HEADER = 1 << 20  # bytes
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,  # it would download them
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,  # every block has the same path
    "temp_directory": "",
    "arrow_large_buffer_size": True,
}


@contextmanager
def _parser(layout: header.Layout, places: Sequence[int]) -> Iterator[Callable[[Any], pa.Table]]:
    """A function from a block to its rows. It leaves malformed ones out, for the caller to count."""
    quote = '"' if quotes.has_quotes(layout.separator) else ""
    with duckdb.connect(config=_CONFIG) as connection, nameless_file(lines.BLOCK) as file:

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
                columns={f"c{place}": "VARCHAR" for place in range(len(layout.names))},
                ignore_errors=True,
                max_line_size=lines.LONGEST_LINE,
                buffer_size=lines.LONGEST_LINE,
            )
            return rows.select(*(f"c{place}" for place in places)).to_arrow_table()

        yield parse


class TextReader:
    def __init__(self, source: Source, first_block: bytes, wanted: Wanted) -> None:
        if first_block.index(b"\n") > LONGEST_HEADER:
            raise UserError(f"The first line of {source.name} is longer than {LONGEST_HEADER >> 20} MiB.")
        self._source = source
        self._layout = header.find(first_block, wanted, source.name)
        self.fields = [Field((name,)) for name in self._layout.names]

    def batches(self, places: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        """The next block is parsed while the caller works on this one."""
        with closing(self._batches(places)) as batches, ThreadPoolExecutor(1) as thread:
            batch = next(batches, None)
            while batch is not None:
                ahead = thread.submit(next, iter(()) if sample else batches, None)
                yield batch
                batch = ahead.result()

    def _batches(self, places: Sequence[int]) -> Generator[Batch, None, None]:
        grammar = quotes.Grammar(self._layout.separator, len(self.fields), places)
        blocks = lines.blocks(self._source)
        *above, first = next(blocks).split(b"\n", self._layout.first_row)
        line = len(above) + 1
        rest = b""
        problem = ""
        is_plain = True  # whether every line of the last block was a row
        with closing(blocks), _parser(self._layout, places) as parse:
            for block in itertools.chain([first], blocks, [None]):
                if block is None and not rest:
                    break
                text = rest + (block or b"")
                count = lines.count(text)
                if is_plain and not rest and len(table := parse(text)) == count:
                    yield self._without_headers(table, places)
                    line += count
                    continue
                records = grammar.records(text, last=block is None)
                rest = records.rest
                table = parse(records.joined())
                is_plain = len(table) == count
                malformed = int(records.is_start.sum()) - len(table)
                if malformed and not problem:
                    problem = self._problem(records, line)
                yield replace(self._without_headers(table, places), malformed=malformed, problem=problem)
                line += len(records.text)
            yield self._above_header(above[:-1], places)

    def _without_headers(self, table: pa.Table, places: Sequence[int]) -> Batch:
        """Files that were joined end to end repeat their header."""
        repeated = pc.equal(table.column(0), self._layout.names[places[0]])
        count = 0
        if self._layout.first_row and pc.any(repeated).as_py():
            for column, place in zip(table.columns, places, strict=True):
                repeated = pc.and_(repeated, pc.equal(column, self._layout.names[place]))
            kept = table.filter(pc.invert(repeated.fill_null(False)))
            count = len(table) - len(kept)
            table = kept
        return Batch([column.cast(ids.UNTYPED) for column in table.columns], headers=count)

    def _above_header(self, above: list[bytes], places: Sequence[int]) -> Batch:
        """A title is passed over, but what could be a row is counted."""
        rows = [header.split(line.decode(), self._layout.separator) for line in above]
        count = sum(len(row) == len(self.fields) > 1 and all(row[at] for at in places) for row in rows)
        nothing = [pa.chunked_array([], ids.UNTYPED) for _ in places]
        return Batch(nothing, count, "a line above the header looks like a row" if count else "")

    def _problem(self, records: quotes.Records, first_line: int) -> str:
        expected = len(self.fields)
        is_whole = records.is_start & np.append(records.is_start[1:], True)
        for number in np.flatnonzero(records.is_start).tolist():
            text = records.text[number].as_py().removesuffix("\n")
            found = len(header.split(text, self._layout.separator))
            if found != expected and (is_whole[number] or text.count('"') % 2 == 0):
                return f"line {first_line + number:,} has {found} fields and not {expected}: {text[:80]!r}"
        return f"a row has too few or too many fields, or is longer than {lines.LONGEST_LINE >> 20} MiB"
