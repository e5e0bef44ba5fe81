"""Users' own ids to dense numbers and back. An id is kept as an integer or as text, and two never merge."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

# What the text reader gives. A text file has no types, so only its digits become integers; a column of
# strings from anywhere else stays one.
UNTYPED = pa.large_binary()
TEXT = pa.large_string()
LONGEST = 65_536  # bytes of an id
_NUMBER = r"^-?\d+(\.0)?$"
_MISSING_NUMBERS = pa.array(["na", "n/a", "nan", "null", "none", "\\n", "<na>"])
# What some value of a column is like. The whole column's traits decide how each value is read.
Traits = frozenset[str]


@contextmanager
def readable(role: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise UserError(f"The {role} ids must be integers or UTF-8 text: {error}.") from error


def distinct(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each row's place among the distinct values, or −1 for null, and those values."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string_view(column.type):
        column = column.cast(TEXT)
    if column.null_count == len(column):
        return np.full(len(column), -1, np.int32), pa.array([], column.type)
    if dense := _dense(column):
        return dense
    encoded = pc.dictionary_encode(column).combine_chunks()
    return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary


def _dense(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array] | None:
    """Integers that lie close together are numbered by a table, several times faster than by hashing."""
    if not pa.types.is_integer(column.type) or column.null_count or not len(column):
        return None
    values = column.to_numpy()
    low, high = int(values.min()), int(values.max())
    if high - low > min(16 * len(values), 1 << 26) or high >= 2**63:
        return None
    slots, number = values.astype(np.int64, copy=False) - low, np.zeros(high - low + 1, np.int32)
    number[slots] = 1
    used = np.flatnonzero(number)
    number[used] = np.arange(len(used), dtype=np.int32)
    return number[slots], pa.array(used + low, column.type)


def numbered(values: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """As `distinct`, with the values sorted."""
    if dense := _dense(values):
        return dense
    codes, known = distinct(values)
    order = pc.sort_indices(known).to_numpy()
    return np.append(inverse(order), np.int32(-1))[codes], known.take(order)


def inverse(order: np.ndarray) -> np.ndarray:
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


def encode(column: pa.ChunkedArray, role: str) -> tuple[np.ndarray, pa.Array]:
    """Number a whole column's values. Returns a code for each row (−1 where blank) and the sorted ids."""
    with readable(role):
        codes, values = distinct(column)
        places, known = numbered(pa.chunked_array([canonical(values, traits_of(values, role))]))
    return np.append(places, np.int32(-1))[codes], known


def untyped(values: pa.Array) -> pa.Array:
    return values.cast(TEXT).cast(UNTYPED)


def _texts(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """With null for blanks: as words, and as numbers. Among numbers `NA` is a blank; among words, an id."""
    text = values.cast(TEXT)
    trimmed = pc.utf8_trim_whitespace(text)
    words = _blank(trimmed if values.type == UNTYPED else text, pc.equal(trimmed, ""))
    return words, _blank(
        trimmed, pc.or_(pc.equal(trimmed, ""), pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS))
    )


def _undotted(numbers: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(numbers, 0, -2)


def traits_of(values: pa.Array, role: str) -> Traits:
    if pa.types.is_integer(values.type):
        return Traits()
    if pa.types.is_floating(values.type):
        exact = 2 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        if pc.any(pc.greater_equal(pc.abs(values), float(exact))).as_py():
            raise UserError(
                f"The {role} ids are floats too large to be exact. Store them as integers or text."
            )
        return Traits(["fraction"] if pc.any(pc.greater(values, pc.floor(values))).as_py() else [])
    if (pc.max(pc.binary_length(values.cast(TEXT))).as_py() or 0) > LONGEST:
        raise UserError(f"A {role} id is longer than {LONGEST:,} bytes. Is a quote left open?")
    numbers = _texts(values)[1].drop_null()
    if not pc.all(pc.match_substring_regex(numbers, _NUMBER), min_count=0).as_py():
        return Traits(["word"])
    dotted = pc.ends_with(numbers, ".0")
    digits = pc.if_else(dotted, _undotted(numbers), numbers)
    try:
        changed = not digits.cast(pa.int64()).cast(TEXT).equals(digits)
    except pa.ArrowInvalid:
        changed = True
    found = {"dotted": dotted.true_count, "undotted": dotted.false_count, "no integer": changed}
    return Traits(name for name, there in found.items() if there)


def canonical(values: pa.Array, traits: Traits) -> pa.Array:
    """Raw values as int64 (uint64 if stored so) or text, with null for the blank ones."""
    if pa.types.is_integer(values.type):
        return values if values.type == pa.uint64() else values.cast(pa.int64())
    if pa.types.is_floating(values.type):
        return _blank(values, pc.is_nan(values)).cast(TEXT if traits else pa.int64())
    words, numbers = _texts(values)
    if "word" in traits or not traits:
        return words
    if "undotted" not in traits:
        numbers = _undotted(numbers)
    return numbers.cast(pa.int64()) if values.type == UNTYPED and len(traits) == 1 else numbers


def _blank(values: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, pa.scalar(None, values.type), values)


def listed(column: pa.ChunkedArray, role: str) -> pa.Array:
    """A column's distinct ids, in the order of their first rows."""
    if pa.types.is_signed_integer(column.type):
        return column.unique().drop_null().cast(pa.int64())
    codes, known = encode(column, role)
    return known.take(pc.unique(codes[codes >= 0]))


def at_most(known: pa.Array, wanted: pa.Array) -> np.ndarray:
    """How many of the sorted `known` are at most each wanted value: bisection, all values in step."""
    if pa.types.is_integer(known.type):
        return np.searchsorted(known.to_numpy(), wanted.to_numpy(), side="right")
    count = np.zeros(len(wanted), np.int64)
    for bit in reversed(range(len(known).bit_length())):
        more = np.minimum(count + (1 << bit), len(known))
        count = np.where(pc.less_equal(known.take(more - 1), wanted).to_numpy(False), more, count)
    return count


class Index:
    """Finds ids among the sorted ones of `encode`. The integer 7 and the text `7` are one id."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known

    def find(self, wanted: pa.Array) -> np.ndarray:
        """The place of each wanted id, or −1."""
        known, possible = self.known, np.ones(len(wanted), bool)
        if wanted.type != known.type:
            wanted = wanted.cast(TEXT if pa.types.is_integer(known.type) else known.type)
        if wanted.type != known.type:
            limits, whole = np.iinfo(known.type.to_pandas_dtype()), pa.decimal128(21)
            digits = pc.match_substring_regex(wanted, r"^(0|-?[1-9]\d{0,19})$")
            number = pc.if_else(digits, wanted, "0").cast(whole)
            low, high = (pa.scalar(limit, whole) for limit in (limits.min, limits.max))
            fits = pc.and_(digits, pc.and_(pc.greater_equal(number, low), pc.less_equal(number, high)))
            wanted, possible = pc.if_else(fits, wanted, "0").cast(known.type), fits.to_numpy(False)
        places = np.maximum(at_most(known, wanted) - 1, 0)
        return np.where(possible & pc.equal(known.take(places), wanted).to_numpy(False), places, -1)
