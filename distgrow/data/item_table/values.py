"""The values in a column's cells: categories, words or numbers."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.id_values import TEXT

BETWEEN_VALUES = "\x1f"  # ASCII's unit separator, which no export has in its text
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts without spaces
_BLANKS = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "<na>", "-", "[]", "{}"], TEXT)
_ALWAYS_BETWEEN = rf"{BETWEEN_VALUES}|[|>»›→]|::"
_BRACKETED = r"(?s)^[\[{].*[\]}]$"
_BETWEEN_QUOTED = r"""["'][\]\s]*[,\s][\[\s]*["']"""
_AROUND_ELEMENT = "[]{}\"' \t\r\n"
_READ_CHARACTERS = 400  # of a text; its start says what it is about
_CURRENCY = r"[\p{Sc}\pZ%']|^(usd|eur|gbp|chf)|(usd|eur|gbp|chf|kr|zł)$"
_COMMAS_IN_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"
_POINTS_IN_THOUSANDS = r"^[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?$"
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ t].*)?$"
_YEAR_LAST = r"^(?:\d\d?[-/. ]+(?:\d\d?|\pL+)|\pL+\.? \d\d?)[-/., ]+((?:19|20)\d\d)(?:[ ,].*)?$"


class Values(NamedTuple):
    """Some cells' values, one after the other."""

    row: np.ndarray  # [values]: the cell that each is from
    text: pa.Array  # [values] in lower case


def without_blanks(text: pa.Array) -> pa.Array:
    """Without the spaces around each value, and with null for all that stands for a blank."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _BLANKS), pa.scalar(None, TEXT), text)


def categories(cells: pa.Array, separator: str = "") -> Values:
    """Each cell's value, or its list's. `separator` splits cells as `|` and `>` always do."""
    text = _with_lists_opened(_folded(cells))
    if separator:
        text = pc.replace_substring(text, separator, BETWEEN_VALUES)
    parts = pc.split_pattern_regex(text, _ALWAYS_BETWEEN)
    elements = pc.utf8_trim(parts.flatten(), _AROUND_ELEMENT)
    # Integers among blanks are saved as floats.
    elements = pc.replace_substring_regex(elements, r"^(-?\d+)\.0+$", r"\1")
    return _values(parts, without_blanks(elements))


def _with_lists_opened(text: pa.Array) -> pa.Array:
    """Split the lists that JSON, Python, NumPy and PostgreSQL write. Only quotes protect a comma."""
    is_list = pc.match_substring_regex(text, _BRACKETED)
    if not is_list.true_count:
        return text
    of_quoted = pc.replace_substring_regex(text, _BETWEEN_QUOTED, BETWEEN_VALUES)
    of_plain = pc.replace_substring(text, ",", BETWEEN_VALUES)
    of_numbers = pc.replace_substring_regex(text, r"[,\s]+", BETWEEN_VALUES)
    opened = pc.if_else(pc.match_substring_regex(text, r"""^\[[\[\s]*["']"""), of_quoted, of_plain)
    opened = pc.if_else(pc.match_substring_regex(text, r"^\[[-+.\de,\s]*\]$"), of_numbers, opened)
    return pc.if_else(is_list, opened, text)


def words(cells: pa.Array) -> Values:
    """Each cell's words. In a script without spaces, those are the pairs of neighbouring characters."""
    text = _folded(pc.utf8_slice_codeunits(cells, 0, _READ_CHARACTERS))
    text = pc.replace_substring_regex(text, r"&#?\w+;", " ")  # HTML's entities
    if not _is_ascii(text):
        text = pc.replace_substring_regex(text, f"({UNSPACED}+)", r" \1 ")
        text = pc.replace_substring_regex(text, f"({UNSPACED})", r"\1 \1")  # abc → a ab bc c
    parts = pc.split_pattern_regex(text, r"[^\pL\pN\pM]+")
    found = parts.flatten()
    return _values(parts, pc.if_else(pc.equal(found, ""), pa.scalar(None, TEXT), found))


def numbers(text: pa.Array) -> np.ndarray:
    """`categories` as float64, or NaN. Prices may have a currency, and dates give their seconds."""
    seconds = _dates(text).cast(pa.int64()).cast(pa.float64())
    text = pc.replace_substring_regex(text, _CURRENCY, "")
    for pattern, mark in ((_COMMAS_IN_THOUSANDS, ","), (_POINTS_IN_THOUSANDS, ".")):
        text = pc.if_else(pc.match_substring_regex(text, pattern), pc.replace_substring(text, mark, ""), text)
    text = pc.replace_substring(text, ",", ".")
    parsed = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, pa.scalar(None, TEXT))
    either = pc.coalesce(parsed.cast(pa.float64()), seconds)
    return either.to_numpy(zero_copy_only=False)


def _dates(text: pa.Array) -> pa.Array:
    """Timestamps, or null. A date that ends in its year gives only that, as 1/2/2024 is ambiguous."""
    text = pc.replace_substring_regex(text, _YEAR_FIRST, r"\1-\2-\3")
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\1-07-01")
    return pc.strptime(text, "%Y-%m-%d", "s", error_is_null=True)


def _folded(text: pa.Array) -> pa.Array:
    """In one spelling: lower case, without HTML's tags, and with accents and wide letters in one form."""
    text = pc.utf8_lower(text if _is_ascii(text) else pc.utf8_normalize(text, "NFKC"))
    return pc.replace_substring_regex(text, r"</?[a-z][^<>]*>", " ")


def _is_ascii(text: pa.Array) -> bool:
    return not pc.string_is_ascii(text).false_count


def _values(lists: pa.Array, elements: pa.Array) -> Values:
    """The `elements` of the `lists` that are not null."""
    row = pc.list_parent_indices(lists).filter(elements.is_valid())
    return Values(row.to_numpy(), elements.drop_null())
