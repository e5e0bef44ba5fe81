"""What a column's raw values are as ids. An id is an integer or text, and two different ones never merge.

The whole column decides: `7` is an integer among integers, but text beside `007`. So each chunk reports its
`Traits`, and `canonical` then reads every chunk by the traits of all.
"""

import decimal
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

# What the text reader gives. A text file has no types, so only its digits become integers; a column of
# strings from anywhere else stays one.
UNTYPED = pa.large_binary()
TEXT = pa.large_string()
MAX_ID_BYTES = 65_536
_NUMBER = r"^-?\d+(\.0)?$"
UNDECODED = r"\\udc[89a-f][0-9a-f]"  # what the text reader makes of a byte that is no UTF-8
_ROUNDED = r"^\d([.,]\d+)?E\+\d\d$"  # what a spreadsheet makes of a long number
_BRACKETED = r"^(\[.*\]|\{.*:.*\})$"
_SEVERAL_ELEMENTS = r"[,:]|\d +\d|' '"
_UUID_BYTES = 16
_UUID_GROUP_OFFSETS = (0, 8, 12, 16, 20, 32)  # in hex digits
_MISSING_NUMBERS = pa.array(["na", "n/a", "nan", "null", "none", "\\n", "<na>"])


class Trait(Enum):
    """A property that at least one value of a column has."""

    FRACTION = auto()  # a float that is not whole
    WORD = auto()  # text that is no whole number
    DOTTED = auto()  # a whole number written as `7.0`
    UNDOTTED = auto()  # a whole number written as `7`
    NOT_INT64 = auto()  # digits that an int64 would change: `007`, or too many


Traits = frozenset[Trait]


@contextmanager
def reading(role: str) -> Iterator[None]:
    """Report Arrow's failure to convert a column of ids as the user's mistake."""
    try:
        yield
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise UserError(f"The {role} ids must be integers or UTF-8 text: {error}.") from error


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column of any Arrow type as integers, floats or text."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    dtype = column.type
    if pa.types.is_string_view(dtype) or pa.types.is_binary_view(dtype):
        return column.cast(TEXT)
    if pa.types.is_decimal(dtype):
        return _decimal_digits(column).cast(UNTYPED)
    if dtype == pa.uuid() or (dtype == pa.binary(_UUID_BYTES) and not _is_utf8(column)):
        return _uuid_texts(column)
    return column


def untyped(values: pa.Array) -> pa.Array:
    """Values as a text file would give them, so that columns of different types can be joined."""
    return plain(values).cast(TEXT).cast(UNTYPED)


def _decimal_digits(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decimals as text without trailing zeros. Warehouses store every number as a decimal."""
    try:
        return column.cast(pa.decimal128(38, 0)).cast(TEXT)
    except pa.ArrowInvalid:
        exact = decimal.Context(prec=decimal.MAX_PREC)
        texts = [None if x is None else format(x.normalize(exact), "f") for x in column.to_pylist()]
        return pa.chunked_array([texts], TEXT)


def _is_utf8(column: pa.ChunkedArray) -> bool:
    try:
        column.cast(UNTYPED).cast(TEXT)
    except pa.ArrowInvalid:
        return False
    return True


def _uuid_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    encoded = column.cast(pa.binary(_UUID_BYTES)).dictionary_encode().combine_chunks()
    digits = pa.array([value.hex() for value in encoded.dictionary.to_pylist()], TEXT)
    groups = [pc.utf8_slice_codeunits(digits, start, stop) for start, stop in pairwise(_UUID_GROUP_OFFSETS)]
    texts = pc.binary_join_element_wise(*groups, pa.scalar("-", TEXT))
    return pa.chunked_array([texts.take(encoded.indices)])


def are_lists(column: pa.ChunkedArray) -> bool:
    """Whether a column starts with lists or records that were saved as text, such as `[1, 2]`."""
    if column.type not in (UNTYPED, TEXT, pa.string()):
        return False
    head = column[:100].drop_null()
    if not pc.all(pc.match_substring_regex(head, _BRACKETED)).as_py():
        return False
    return bool(pc.any(pc.match_substring_regex(head, _SEVERAL_ELEMENTS)).as_py())


def traits_of(values: pa.Array, role: str) -> Traits:
    """The traits of some `plain` values. Values that may have merged already are refused."""
    if pa.types.is_integer(values.type):
        return Traits()
    if pa.types.is_floating(values.type):
        return _float_traits(values, role)
    return _text_traits(values, role)


def _float_traits(values: pa.Array, role: str) -> Traits:
    first_inexact = 2 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
    if pc.any(pc.greater_equal(pc.abs(values), float(first_inexact))).as_py():
        raise UserError(f"The {role} ids are floats too large to be exact. Store them as integers or text.")
    if pc.any(pc.greater(values, pc.floor(values))).as_py():
        return Traits([Trait.FRACTION])
    return Traits()


def _text_traits(values: pa.Array, role: str) -> Traits:
    longest = pc.max(pc.binary_length(values.cast(TEXT))).as_py() or 0
    if longest > MAX_ID_BYTES:
        raise UserError(f"A {role} id is longer than {MAX_ID_BYTES:,} bytes. Is a quote left open?")
    numbers = _as_numbers(values).drop_null()
    if values.type == UNTYPED:
        _refuse_mangled(numbers, role)
    if not pc.all(pc.match_substring_regex(numbers, _NUMBER), min_count=0).as_py():
        return Traits([Trait.WORD])

    traits = set()
    is_dotted = pc.ends_with(numbers, ".0")
    if is_dotted.true_count:
        traits.add(Trait.DOTTED)
    if is_dotted.false_count:
        traits.add(Trait.UNDOTTED)
    if not _survive_int64(pc.if_else(is_dotted, _without_dot_zero(numbers), numbers)):
        traits.add(Trait.NOT_INT64)
    return Traits(traits)


def _survive_int64(digits: pa.Array) -> bool:
    try:
        return bool(digits.cast(pa.int64()).cast(TEXT).equals(digits))
    except pa.ArrowInvalid:
        return False


def _refuse_mangled(texts: pa.Array, role: str) -> None:
    mangled = texts.filter(pc.match_substring_regex(texts, f"{UNDECODED}|{_ROUNDED}"))
    if not len(mangled):
        return
    example = mangled[0].as_py()
    if "\\udc" in example:
        shown = re.sub(UNDECODED, "?", example)
        raise UserError(f"The {role} id {shown!r} is not UTF-8 text. Save the file as CSV UTF-8.")
    raise UserError(
        f"The {role} id {example} has been rounded by a spreadsheet, so different ids may have merged. "
        "Export the column as text."
    )


def canonical(values: pa.Array, traits: Traits) -> pa.Array:
    """`plain` values as ids: int64 (uint64 if stored so) or text, with null for the blank ones.

    `traits` are those of the whole column.
    """
    if values.type == pa.uint64():
        return values
    if pa.types.is_integer(values.type):
        return values.cast(pa.int64())
    if pa.types.is_floating(values.type):
        dtype = TEXT if Trait.FRACTION in traits else pa.int64()
        return _null_where(pc.is_nan(values), values).cast(dtype)
    if Trait.WORD in traits or not traits:
        return _as_words(values)

    numbers = _as_numbers(values)
    if Trait.UNDOTTED not in traits:
        numbers = _without_dot_zero(numbers)
    are_integers = traits in ({Trait.DOTTED}, {Trait.UNDOTTED})
    if are_integers and values.type == UNTYPED:
        return numbers.cast(pa.int64())
    return numbers


def _as_words(values: pa.Array) -> pa.Array:
    """Text with null for blanks. Only a text file's values lose the spaces around them."""
    text = values.cast(TEXT)
    trimmed = pc.utf8_trim_whitespace(text)
    return _null_where(pc.equal(trimmed, ""), trimmed if values.type == UNTYPED else text)


def _as_numbers(values: pa.Array) -> pa.Array:
    """Trimmed text with null for blanks. Among numbers `NA` is a blank, while among words it is an id."""
    text = values.cast(TEXT)
    trimmed = pc.utf8_trim_whitespace(text)
    is_blank = pc.or_(pc.equal(trimmed, ""), pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS))
    return _null_where(is_blank, trimmed)


def _without_dot_zero(numbers: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(numbers, 0, -2)


def _null_where(mask: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, values.type), values)
