"""Stages 2 and 3: give every id its final code, which is its index among all the log's sorted ids.

No task sees all ids. They are cut into consecutive ranges, and each range is sorted by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from distgrow.data import id_values, ids, sources
from distgrow.data.arrays import group_by, offsets_of, split_by_sizes
from distgrow.data.encoding.chunks import ROLES, StoredChunk
from distgrow.data.executor import Executor
from distgrow.data.id_values import UNTYPED, Traits
from distgrow.data.spill import BlockRef, SpillStore


@dataclass(frozen=True)
class CodeMap:
    """What turns one chunk's local codes of one role into final ones."""

    sent_index: BlockRef  # each of the chunk's distinct values' index among the ids that it sent, or −1
    range_codes: list[BlockRef]  # for each range: the codes within it of the ids that the chunk sent there

    def final_codes(self, range_offsets: np.ndarray) -> np.ndarray:
        """[distinct values + 1]: the code for each local one, or −1. The last is for the local code −1."""
        parts = [
            block.fetch()["code"].to_numpy() + start
            for block, start in zip(self.range_codes, range_offsets[:-1], strict=True)
        ]
        sent_codes = np.concatenate([*parts, [-1]]).astype(np.int32)
        return sent_codes[self.sent_index.fetch()["index"].to_numpy()]


@dataclass(frozen=True)
class EncodedIds:
    """All users, or all items, and how each chunk's rows refer to them."""

    table: pa.Table  # the sorted ids, in the column `id`
    range_offsets: np.ndarray  # [ranges + 1]: the first code of each range
    code_maps: list[CodeMap]  # one for each chunk
    blank_rows: int


@dataclass(frozen=True)
class _IdRule:
    """How one role's values become ids. It is the same for all chunks, since the whole column decides."""

    role: str
    dtype: pa.DataType
    traits: Traits = frozenset()

    def traits_in(self, values: BlockRef) -> Traits:
        with id_values.reading(self.role):
            return id_values.traits_of(self._cast(values.fetch()["id"].combine_chunks()), self.role)

    def ids_of(self, values: pa.Array) -> pa.Array:
        with id_values.reading(self.role):
            return id_values.canonical(self._cast(values), self.traits)

    def _cast(self, values: pa.Array) -> pa.Array:
        if self.dtype == UNTYPED and values.type != UNTYPED:
            return id_values.untyped(values)
        return values.cast(self.dtype)


@dataclass(frozen=True)
class _SentIds:
    """One chunk's ids of one role, after stage 2."""

    sent_index: BlockRef  # as in `CodeMap`
    by_range: list[BlockRef]
    blank_rows: int


@dataclass(frozen=True)
class _EncodedRange:
    """One range of ids, after stage 3."""

    size: int
    sorted_ids: BlockRef
    codes_by_chunk: list[BlockRef]


def encode_ids(chunks: list[StoredChunk], executor: Executor) -> dict[str, EncodedIds]:
    """The users and the items of the rows that have both, by role."""
    rules = {}
    boundaries = {}
    for role in ROLES:
        rules[role] = _id_rule(role, chunks, executor)
        boundaries[role] = _range_boundaries(rules[role], chunks)
    sent = executor.run_stage(partial(_shuffle_ids, rules, boundaries), chunks)
    return {role: _encode_role([by_role[role] for by_role in sent], executor) for role in ROLES}


def _id_rule(role: str, chunks: list[StoredChunk], executor: Executor) -> _IdRule:
    dtypes = {chunk.samples[role].type for chunk in chunks} - {pa.null()}
    rule = _IdRule(role, dtypes.pop() if len(dtypes) == 1 else UNTYPED)
    if pa.types.is_integer(rule.dtype):
        return rule
    traits_by_chunk = executor.map(rule.traits_in, [chunk.values[role] for chunk in chunks])
    return replace(rule, traits=Traits().union(*traits_by_chunk))


def _range_boundaries(rule: _IdRule, chunks: list[StoredChunk]) -> pa.Array:
    """The first id of each range but the first. By the sample, a range has about a chunk's rows."""
    samples = [rule.ids_of(chunk.samples[rule.role]) for chunk in chunks]
    sample = pa.concat_arrays(samples).drop_null().sort()
    rows = sum(chunk.rows for chunk in chunks)
    ranges = min(math.ceil(rows / sources.CHUNK_ROWS), len(sample))
    quantiles = np.arange(1, ranges) * len(sample) // max(1, ranges)
    return sample.take(quantiles).unique()


def _shuffle_ids(
    rules: dict[str, _IdRule], boundaries: dict[str, pa.Array], store: SpillStore, chunk: StoredChunk
) -> dict[str, _SentIds]:
    """Stage 2, for one chunk."""
    chunk_ids = {
        role: rules[role].ids_of(chunk.values[role].fetch()["id"].combine_chunks()) for role in ROLES
    }
    is_used, blank_rows = _used_ids(chunk_ids, chunk.local_codes.fetch())
    sent = {}
    for role in ROLES:
        used = np.flatnonzero(is_used[role])
        range_of_id = ids.search_right(boundaries[role], chunk_ids[role].take(used))
        order, spans = group_by(range_of_id, len(boundaries[role]) + 1)
        grouped = used[order]
        sent_index = np.full(len(is_used[role]), -1, np.int32)
        sent_index[grouped] = np.arange(len(grouped))
        table = pa.table({"id": chunk_ids[role].take(grouped)})
        by_range = [table[span] for span in spans]
        index_block, *range_blocks = store.put([pa.table({"index": sent_index}), *by_range])
        sent[role] = _SentIds(index_block, range_blocks, blank_rows[role])
    return sent


def _used_ids(
    chunk_ids: dict[str, pa.Array], local_codes: pa.Table
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """By role: which ids occur in a row that has both a user and an item, and how many rows are blank.

    Each mask ends in an extra False, which the code −1 finds.
    """
    codes = {role: local_codes[role].to_numpy() for role in ROLES}
    is_id = {role: np.append(chunk_ids[role].is_valid().to_numpy(False), False) for role in ROLES}
    if not any(chunk_ids[role].null_count or codes[role].min() < 0 for role in ROLES):
        return is_id, dict.fromkeys(ROLES, 0)

    is_filled = {role: is_id[role][codes[role]] for role in ROLES}
    has_both = is_filled["user"] & is_filled["item"]
    is_used = {role: np.bincount(codes[role][has_both], minlength=len(is_id[role])) > 0 for role in ROLES}
    blank_rows = {role: int(np.count_nonzero(~is_filled[role])) for role in ROLES}
    return is_used, blank_rows


def _encode_role(sent: list[_SentIds], executor: Executor) -> EncodedIds:
    """`sent` has one role's ids from each chunk."""
    blocks_by_range = list(zip(*(chunk.by_range for chunk in sent), strict=True))
    ranges = executor.run_stage(_encode_range, blocks_by_range)
    code_maps = [
        CodeMap(chunk.sent_index, [each.codes_by_chunk[number] for each in ranges])
        for number, chunk in enumerate(sent)
    ]
    return EncodedIds(
        table=executor.concatenate(each.sorted_ids for each in ranges),
        range_offsets=offsets_of(np.array([each.size for each in ranges])),
        code_maps=code_maps,
        blank_rows=sum(chunk.blank_rows for chunk in sent),
    )


def _encode_range(store: SpillStore, blocks: Sequence[BlockRef]) -> _EncodedRange:
    """Stage 3, for one range. `blocks` has the ids that each chunk sent."""
    parts = [block.fetch() for block in blocks]
    codes, sorted_ids = ids.sorted_distinct(pa.concat_tables(parts)["id"])
    codes_by_chunk = split_by_sizes(codes, [len(part) for part in parts])
    code_tables = [pa.table({"code": chunk_codes}) for chunk_codes in codes_by_chunk]
    id_block, *code_blocks = store.put([pa.table({"id": sorted_ids}), *code_tables])
    return _EncodedRange(len(sorted_ids), id_block, code_blocks)
