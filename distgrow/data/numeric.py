"""Columns of numbers, however they are written."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

_NUMBER_BY_WORDS = {"true": "1", "false": "0", "|na|n/a|null|none": "nan"}  # the keys are patterns
_WITH_COMMA = r"^[-+]?\d+,\d+(e[-+]?\d+)?$"
_IN_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"


def numbers(column: pa.ChunkedArray, what: str) -> np.ndarray:
    """Numbers, truth values or their text as float64, with NaN for blanks. `what` names the column."""
    try:
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.large_string())))
            for words, number in _NUMBER_BY_WORDS.items():
                column = pc.replace_substring_regex(column, f"^({words})$", number)
            column = _with_decimal_points(column, what)
        return column.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise UserError(f"The {what} column must hold numbers: {error}.") from error


def _with_decimal_points(text: pa.ChunkedArray, what: str) -> pa.ChunkedArray:
    """Spreadsheets in much of the world write 4,5."""
    with_comma = text.filter(pc.match_substring(text, ","))
    if not len(with_comma):
        return text
    others = with_comma.filter(pc.invert(pc.match_substring_regex(with_comma, _WITH_COMMA)))
    if len(others):
        raise UserError(
            f"The {what} column must hold numbers, with no separator of thousands, not {others[0].as_py()!r}."
        )
    if pc.all(pc.match_substring_regex(with_comma, _IN_THOUSANDS)).as_py():
        raise UserError(
            f"In the {what} column, the comma of {with_comma[0]} could mark decimals or thousands. "
            "Save the numbers with a decimal point, and no separator of thousands."
        )
    return pc.replace_substring(text, ",", ".")
