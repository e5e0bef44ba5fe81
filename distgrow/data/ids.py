"""Users' own ids to dense numbers and back. An id is kept as an integer or as text, and two never merge."""

import decimal
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError
from distgrow.messages import logger

# What the text reader gives. A text file has no types, so only its digits become integers; a column of
# strings from anywhere else stays one.
UNTYPED = pa.large_binary()
TEXT = pa.large_string()
LONGEST = 65_536  # bytes of an id
_NUMBER = r"^-?\d+(\.0)?$"
_UNDECODED = r"\\udc[89a-f][0-9a-f]"  # what the text reader makes of a byte that is no UTF-8
_ROUNDED = r"^\d([.,]\d+)?E\+\d\d$"  # what a spreadsheet makes of a long number
_LIST = r"^(\[.*\]|\{.*:.*\})$"
_UUID_BYTES = 16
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
    column = _plain(column)
    if column.null_count == len(column):
        return np.full(len(column), -1, np.int32), pa.array([], column.type)
    if column.type == UNTYPED:
        column = _as_integers(column)
    if dense := _dense(column):
        return dense
    encoded = pc.dictionary_encode(column).combine_chunks()
    return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary


def _as_integers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text that is all plain integers, which are quicker to number. Any other is returned as it is."""
    try:
        column[:1000].cast(pa.int64())  # a cast that fails still takes its time
        numbers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column
    below_one = column.filter(pc.less(column, pa.scalar(b"1", UNTYPED)))  # as a sign or a leading zero is
    is_plain = pc.all(pc.equal(below_one, pa.scalar(b"0", UNTYPED)), min_count=0).as_py()
    return numbers if is_plain else column


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Ids of any type as integers, floats or text."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return column.cast(TEXT)
    if pa.types.is_decimal(kind):
        return _decimal_digits(column).cast(UNTYPED)
    if kind == pa.uuid() or (kind == pa.binary(_UUID_BYTES) and not _is_text(column)):
        return _uuid_texts(column)
    return column


def _decimal_digits(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Warehouses store every number as a decimal, with zeros behind its point."""
    try:
        return column.cast(pa.decimal128(38, 0)).cast(TEXT)
    except pa.ArrowInvalid:
        exact = decimal.Context(prec=decimal.MAX_PREC)
        texts = [None if x is None else format(x.normalize(exact), "f") for x in column.to_pylist()]
        return pa.chunked_array([texts], TEXT)


def _is_text(column: pa.ChunkedArray) -> bool:
    try:
        column.cast(UNTYPED).cast(TEXT)
    except pa.ArrowInvalid:
        return False
    return True


def _uuid_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    encoded = column.cast(pa.binary(_UUID_BYTES)).dictionary_encode().combine_chunks()
    digits = pa.array([value.hex() for value in encoded.dictionary.to_pylist()], TEXT)
    groups = [pc.utf8_slice_codeunits(digits, *span) for span in pairwise((0, 8, 12, 16, 20, 32))]
    texts = pc.binary_join_element_wise(*groups, pa.scalar("-", TEXT))
    return pa.chunked_array([texts.take(encoded.indices)])


def are_lists(column: pa.ChunkedArray) -> bool:
    """Whether a column starts with lists or records that were saved as text, such as `[1, 2]`."""
    if column.type not in (UNTYPED, TEXT, pa.string()):
        return False
    start = column[:100].drop_null()
    enclosed = pc.all(pc.match_substring_regex(start, _LIST)).as_py()
    return bool(enclosed and pc.any(pc.match_substring_regex(start, r"[,:]|\d +\d|' '")).as_py())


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
    return _plain(values).cast(TEXT).cast(UNTYPED)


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
    if values.type == UNTYPED:
        _refuse_mangled(numbers, role)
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


def _refuse_mangled(texts: pa.Array, role: str) -> None:
    mangled = texts.filter(pc.match_substring_regex(texts, f"{_UNDECODED}|{_ROUNDED}"))
    if not len(mangled):
        return
    example = mangled[0].as_py()
    if "\\udc" in example:
        shown = re.sub(_UNDECODED, "?", example)
        raise UserError(f"The {role} id {shown!r} is not UTF-8 text. Save the file as CSV UTF-8.")
    raise UserError(
        f"The {role} id {example} has been rounded by a spreadsheet, so different ids may have merged. "
        "Export the column as text."
    )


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


def united(own: pa.Array, others: list[pa.Array], role: str) -> tuple[list[np.ndarray], pa.Array]:
    """The sorted ids of all the arrays, and the places of each array's among them, `own` first.

    They keep the type of `own` where it can hold them all.
    """
    every = [own, *(_as_type(names, own.type) for names in others)]
    if strangers := [names for names in every if names.type != own.type]:
        words = strangers[0].filter(~_fits(strangers[0].cast(TEXT), own.type))
        logger.warning(
            "The %s ids were integers, but %r is none. They are all text from here on, in outputs too.",
            role,
            str(words[0]),
        )
        every = [names.cast(TEXT) for names in every]
    places, known = numbered(pa.chunked_array(every))
    return np.split(places, np.cumsum([len(names) for names in every])[:-1]), known


def _as_type(names: pa.Array, kind: pa.DataType) -> pa.Array:
    if names.type == kind or kind == TEXT or _fits(names.cast(TEXT), kind).all():
        return names.cast(kind)
    return names


def _fits(texts: pa.Array, kind: pa.DataType) -> np.ndarray:
    """Which texts are integers of this type, written the one way that such an integer is."""
    limits = np.iinfo(kind.to_pandas_dtype())
    whole = pa.decimal128(21)
    digits = pc.match_substring_regex(texts, r"^(0|-?[1-9]\d{0,19})$")
    number = pc.if_else(digits, texts, "0").cast(whole)
    above = pc.greater_equal(number, pa.scalar(limits.min, whole))
    below = pc.less_equal(number, pa.scalar(limits.max, whole))
    return pc.and_(digits, pc.and_(above, below)).to_numpy(zero_copy_only=False)


def at_most(known: pa.Array, wanted: pa.Array) -> np.ndarray:
    """How many of the sorted `known` are at most each wanted value: bisection, all values in step."""
    if pa.types.is_integer(known.type):
        return np.searchsorted(known.to_numpy(), wanted.to_numpy(), side="right")
    count = np.zeros(len(wanted), np.int64)
    for bit in reversed(range(len(known).bit_length())):
        more = np.minimum(count + (1 << bit), len(known))
        count = np.where(pc.less_equal(known.take(more - 1), wanted).to_numpy(False), more, count)
    return count


class IdIndex:
    """Finds ids among the sorted ones of `encode`. The integer 7 and the text `7` are one id."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known

    def find(self, wanted: pa.Array) -> np.ndarray:
        """The place of each wanted id, or −1."""
        known, possible = self.known, np.ones(len(wanted), bool)
        if wanted.type != known.type:
            wanted = wanted.cast(TEXT if pa.types.is_integer(known.type) else known.type)
        if wanted.type != known.type:
            possible = _fits(wanted, known.type)
            wanted = pc.if_else(possible, wanted, "0").cast(known.type)
        places = np.maximum(at_most(known, wanted) - 1, 0)
        return np.where(possible & pc.equal(known.take(places), wanted).to_numpy(False), places, -1)
