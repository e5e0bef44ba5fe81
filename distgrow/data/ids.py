"""Id encoding: from a log's own ids to dense codes. An id's code is its index among the sorted ids."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import id_values
from distgrow.data.arrays import split_by_sizes
from distgrow.data.id_values import TEXT, UNTYPED
from distgrow.messages import logger

_MAX_TABLE_SLOTS = 1 << 26
_MAX_SLOTS_PER_VALUE = 16
_PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,19})$"


def encode(column: pa.ChunkedArray, role: str) -> tuple[np.ndarray, pa.Array]:
    """Encode a whole column of raw values. Returns each row's code, or −1 if blank, and the sorted ids."""
    with id_values.reading(role):
        value_of_row, values = distinct(column)
        ids = id_values.canonical(values, id_values.traits_of(values, role))
        code_of_value, sorted_ids = sorted_distinct(pa.chunked_array([ids]))
    return _recoded(value_of_row, code_of_value), sorted_ids


def listed(column: pa.ChunkedArray, role: str) -> pa.Array:
    """A column's distinct ids, in the order of their first rows."""
    if pa.types.is_signed_integer(column.type):
        return column.unique().drop_null().cast(pa.int64())
    codes, sorted_ids = encode(column, role)
    return sorted_ids.take(pc.unique(codes[codes >= 0]))


def distinct(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each row's index among the distinct values, or −1 for null, and those values in any order."""
    column = id_values.plain(column)
    if column.null_count == len(column):
        return np.full(len(column), -1, np.int32), pa.array([], column.type)
    if column.type == UNTYPED:
        column = _as_integers_if_plain(column)
    by_table = _distinct_by_table(column)
    if by_table is not None:
        return by_table
    encoded = pc.dictionary_encode(column).combine_chunks()
    return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary


def sorted_distinct(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """As `distinct`, with the values sorted."""
    by_table = _distinct_by_table(column)
    if by_table is not None:
        return by_table
    value_of_row, values = distinct(column)
    order = pc.sort_indices(values).to_numpy()
    code_of_value = np.empty(len(order), np.int32)
    code_of_value[order] = np.arange(len(order), dtype=np.int32)
    return _recoded(value_of_row, code_of_value), values.take(order)


def _recoded(codes: np.ndarray, new_code: np.ndarray) -> np.ndarray:
    """`new_code[codes]`, where −1 stays −1."""
    return np.append(new_code, np.int32(-1))[codes]


def _as_integers_if_plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text that is all plain integers as int64, which is quicker to encode. Any other stays as it is."""
    try:
        column[:1000].cast(pa.int64())  # a cast that fails still takes its time
        numbers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column
    # Text with a sign or a leading zero sorts before `1`.
    before_one = column.filter(pc.less(column, pa.scalar(b"1", UNTYPED)))
    is_plain = pc.all(pc.equal(before_one, pa.scalar(b"0", UNTYPED)), min_count=0).as_py()
    return numbers if is_plain else column


def _distinct_by_table(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array] | None:
    """`sorted_distinct` for integers that lie close together: a table is several times faster than hashing.

    None for any other column.
    """
    if not pa.types.is_integer(column.type) or column.null_count or not len(column):
        return None
    values = column.to_numpy()
    smallest = int(values.min())
    largest = int(values.max())
    if largest - smallest > min(_MAX_SLOTS_PER_VALUE * len(values), _MAX_TABLE_SLOTS) or largest >= 2**63:
        return None
    slots = values.astype(np.int64, copy=False) - smallest
    table = np.zeros(largest - smallest + 1, np.int32)
    table[slots] = 1
    used = np.flatnonzero(table)
    table[used] = np.arange(len(used), dtype=np.int32)
    return table[slots], pa.array(used + smallest, column.type)


def union(own: pa.Array, others: list[pa.Array], role: str) -> tuple[list[np.ndarray], pa.Array]:
    """Encode several arrays of ids together. Returns the codes of each, `own` first, and the sorted ids.

    The ids keep the type of `own` if that can hold them all, and otherwise become text.
    """
    arrays = [own, *(_cast_if_exact(ids, own.type) for ids in others)]
    misfits = [ids for ids in arrays if ids.type != own.type]
    if misfits:
        non_integers = misfits[0].filter(~_fits(misfits[0].cast(TEXT), own.type))
        logger.warning(
            "The %s ids were integers, but %r is none. They are all text from here on, in outputs too.",
            role,
            str(non_integers[0]),
        )
        arrays = [ids.cast(TEXT) for ids in arrays]
    codes, sorted_ids = sorted_distinct(pa.chunked_array(arrays))
    return split_by_sizes(codes, [len(ids) for ids in arrays]), sorted_ids


def _cast_if_exact(ids: pa.Array, dtype: pa.DataType) -> pa.Array:
    if ids.type == dtype or dtype == TEXT or _fits(ids.cast(TEXT), dtype).all():
        return ids.cast(dtype)
    return ids


def _fits(texts: pa.Array, dtype: pa.DataType) -> np.ndarray:
    """Which texts are integers of this type, written without padding or a plus sign."""
    limits = np.iinfo(dtype.to_pandas_dtype())
    wide = pa.decimal128(21)  # holds any int64 and uint64
    is_plain = pc.match_substring_regex(texts, _PLAIN_INTEGER)
    number = pc.if_else(is_plain, texts, "0").cast(wide)
    above_min = pc.greater_equal(number, pa.scalar(limits.min, wide))
    below_max = pc.less_equal(number, pa.scalar(limits.max, wide))
    return pc.and_(is_plain, pc.and_(above_min, below_max)).to_numpy(zero_copy_only=False)


def search_right(sorted_ids: pa.Array, wanted: pa.Array) -> np.ndarray:
    """How many of `sorted_ids` are at most each wanted id: NumPy's `searchsorted`, for text too."""
    if pa.types.is_integer(sorted_ids.type):
        return np.searchsorted(sorted_ids.to_numpy(), wanted.to_numpy(), side="right")
    # A binary search of all wanted ids at once, which decides one bit of every count a round.
    count = np.zeros(len(wanted), np.int64)
    for bit in reversed(range(len(sorted_ids).bit_length())):
        candidate = np.minimum(count + (1 << bit), len(sorted_ids))
        is_reached = pc.less_equal(sorted_ids.take(candidate - 1), wanted).to_numpy(zero_copy_only=False)
        count = np.where(is_reached, candidate, count)
    return count


def cast_where_exact(given: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Ids in another type, with null for those that it cannot hold."""
    if given.type == dtype or not pa.types.is_integer(dtype):
        return given.cast(dtype)
    texts = given.cast(TEXT)
    return pc.if_else(_fits(texts, dtype), texts, None).cast(dtype)


@dataclass(frozen=True)
class ExtendedIds:
    """A catalog's ids, followed by a few more of the same type. The catalog is never copied."""

    catalog: pa.Array
    beyond: pa.Array

    def __len__(self) -> int:
        return len(self.catalog) + len(self.beyond)

    def take(self, codes: np.ndarray) -> pa.Array:
        is_beyond = codes >= len(self.catalog)
        if not is_beyond.any():
            return self.catalog.take(codes)
        of_catalog = self.catalog.take(np.where(is_beyond, 0, codes))
        return pc.if_else(is_beyond, self.beyond.take((codes - len(self.catalog)).clip(min=0)), of_catalog)


class IdIndex:
    """A look-up of codes among the sorted ids of `encode`. The integer 7 and the text `7` are one id."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known

    def find(self, wanted: pa.Array) -> np.ndarray:
        """The code of each wanted id, or −1."""
        known = self.known
        could_be_known = np.ones(len(wanted), bool)
        if wanted.type != known.type:
            if pa.types.is_integer(known.type):
                texts = wanted.cast(TEXT)
                could_be_known = _fits(texts, known.type)
                wanted = pc.if_else(could_be_known, texts, "0")
            wanted = wanted.cast(known.type)
        nearest = np.maximum(search_right(known, wanted) - 1, 0)
        is_equal = pc.equal(known.take(nearest), wanted).to_numpy(zero_copy_only=False)
        return np.where(could_be_known & is_equal, nearest, -1)
