"""Stage 1: read the log in chunks, and encode each chunk's ids with codes of its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from distgrow.data import id_values, ids, reader, sources, times
from distgrow.data.executor import Executor
from distgrow.data.spill import BlockRef, SpillStore
from distgrow.data.time_parsing import WAYS

ROLES = ("user", "item")
_SAMPLE_SIZE = 500  # ids of a full chunk

# Reads one source. Its chunks have `user` and `item`, a column for each way to read the time, and any of
# `part`, `reason` and `type`.
ChunkSource = Callable[[], Iterable[reader.Chunk]]


@dataclass(frozen=True)
class StoredChunk:
    """A chunk of the log in a spill store, with the little that the later stages are planned from."""

    rows: int
    values: dict[str, BlockRef]  # by role: its distinct values as they were read, in the column `id`
    local_codes: BlockRef  # a column for each role: each row's index in `values`, or −1 for null
    other_columns: BlockRef
    samples: dict[str, pa.Array]  # by role: the values of evenly spaced rows
    time_summary: times.Summary | None
    has_types: bool
    notes: reader.Notes


def read_chunks(chunk_sources: Sequence[ChunkSource], executor: Executor) -> list[StoredChunk]:
    """Every source's chunks, in the log's order."""
    by_source = executor.run_stage(_read_source, chunk_sources)
    return [chunk for chunks in by_source for chunk in chunks]


def _read_source(store: SpillStore, source: ChunkSource) -> list[StoredChunk]:
    return [_store_chunk(store, chunk) for chunk in source()]


def _store_chunk(store: SpillStore, chunk: reader.Chunk) -> StoredChunk:
    table = chunk.table
    stride = max(1, sources.CHUNK_ROWS // _SAMPLE_SIZE)
    codes = {}
    value_tables = []
    samples = {}
    for role in ROLES:
        with id_values.reading(role):
            codes[role], values = ids.distinct(table[role])
        value_tables.append(pa.table({"id": values}))
        sampled = codes[role][::stride]
        samples[role] = values.take(sampled[sampled >= 0])

    others = table.drop_columns(list(ROLES))
    code_block, other_block, *value_blocks = store.put([pa.table(codes), others, *value_tables])
    time_readings = {way: table[way] for way in WAYS if way in table.column_names}
    return StoredChunk(
        rows=len(table),
        values=dict(zip(ROLES, value_blocks, strict=True)),
        local_codes=code_block,
        other_columns=other_block,
        samples=samples,
        time_summary=times.Summary.of(time_readings) if time_readings else None,
        has_types="type" in table.column_names,
        notes=chunk.notes,
    )
