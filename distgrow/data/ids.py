"""Users' own ids to dense numbers and back. An id is kept as an integer or as text, and two never merge."""

import bisect

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

# What the text reader gives. A text file has no types, so only its digits become integers; a column of
# strings from anywhere else stays one.
UNTYPED = pa.large_binary()
_NUMBER = r"^-?\d+(\.0)?$"
_MISSING_NUMBERS = pa.array(["na", "n/a", "nan", "null", "none", "\\n", "<na>"])


def encode(column: pa.ChunkedArray, role: str) -> tuple[np.ndarray, pa.Array]:
    """Number a column's values. Returns a code for each row (−1 where blank) and the sorted ids."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    try:
        encoded = pc.dictionary_encode(column).combine_chunks()
        values = _canonical(encoded.dictionary, role)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise UserError(f"The {role} ids must be integers or UTF-8 text: {error}.") from error
    ids = pc.unique(values.drop_null()).sort()
    codes = np.append(pc.index_in(values, ids).fill_null(-1).to_numpy(), np.int32(-1))
    return codes[encoded.indices.fill_null(len(values)).to_numpy()], ids


def _canonical(values: pa.Array, role: str) -> pa.Array:
    """Distinct raw values as int64 (uint64 if stored so) or text, with null for the blank ones."""
    if pa.types.is_integer(values.type):
        return values if values.type == pa.uint64() else values.cast(pa.int64())
    if pa.types.is_floating(values.type):
        values = _blank(values, pc.is_nan(values))
        exact = 2 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        if pc.any(pc.greater_equal(pc.abs(values), float(exact))).as_py():
            raise UserError(
                f"The {role} ids are floats too large to be exact. Store them as integers or text."
            )
        if pc.all(pc.equal(values, pc.floor(values)), min_count=0).as_py():
            return values.cast(pa.int64())
    text = values.cast(pa.large_string())
    trimmed = pc.utf8_trim_whitespace(text)
    text = _blank(trimmed if values.type == UNTYPED else text, pc.equal(trimmed, ""))
    # Among numbers `NA` is a blank; among words it may well be an id.
    numbers = pc.utf8_trim_whitespace(_blank(text, pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS)))
    if not pc.all(pc.match_substring_regex(numbers, _NUMBER)).as_py():
        return text
    if pc.all(pc.ends_with(numbers, ".0")).as_py():
        numbers = pc.utf8_slice_codeunits(numbers, 0, -2)
    try:
        integers = numbers.cast(pa.int64())
    except pa.ArrowInvalid:
        return numbers
    return integers if values.type == UNTYPED and integers.cast(numbers.type).equals(numbers) else numbers


def _blank(values: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, pa.scalar(None, values.type), values)


def listed(column: pa.ChunkedArray, role: str) -> pa.Array:
    """A column's distinct ids, in the order of their first rows."""
    if pa.types.is_signed_integer(column.type):
        return column.unique().drop_null().cast(pa.int64())
    codes, known = encode(column, role)
    return known.take(pc.unique(codes[codes >= 0]))


class Index:
    """Finds ids among the sorted ones of `encode`. The integer 7 and the text `7` are one id."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known

    def find(self, wanted: pa.Array) -> np.ndarray:
        """The place of each wanted id, or −1."""
        known = self.known
        if wanted.type == known.type and pa.types.is_integer(known.type):
            values, among = wanted.to_numpy(), known.to_numpy()
            places = np.minimum(np.searchsorted(among, values), len(among) - 1)
            return np.where(among[places] == values, places, -1)
        wanted, known = wanted.cast(pa.large_string()), known.cast(pa.large_string())
        if len(wanted) > 100 or pa.types.is_integer(self.known.type):
            return pc.index_in(wanted, known).fill_null(-1).to_numpy()
        # Hashing every known id would dominate a request for a few users.
        texts = wanted.to_pylist()
        starts = [
            min(bisect.bisect_left(known, text, key=lambda id: id.as_py()), len(known) - 1) for text in texts
        ]
        return np.array(
            [at if known[at].as_py() == text else -1 for at, text in zip(starts, texts, strict=True)]
        )
