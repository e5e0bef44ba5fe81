"""Decide what each column of an item table holds, from its name and a sample of its cells."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.columns import normalized
from distgrow.data.item_table import values
from distgrow.data.prepared import ATTRIBUTE_SLOTS, TableColumn

# The kinds of column.
CATEGORY = "category"
LIST = "list"
NUMBER = "number"
TEXT = "text"

FINE_BINS = 16
_SAMPLED_CELLS = 20_000
_MOST = 0.9  # of a column's values; the others may be typos or remarks
_OCCASIONAL_SEPARATORS = (";", ",", "/")  # these also occur within values
# These match a column's `normalized` name.
_TITLE = re.compile(r"(item|product|article|movie|book|track|song|video|prod|display)?(title|name)")
_CODE = re.compile(r".*(ids?|codes?|no|nr|key|sku|ean|upc|gtin|isbn\d*)")
_MEASURE = re.compile(
    r"price|cost|amount|year|date|weight|width|height|length|depth|size|volume|count(?!r)|quantity|qty|"
    r"stock|rating|stars|score|rank|duration|runtime|minutes|pages|^(min|max)?age"
)


class _Useless(Exception):
    """A column says nothing of which items are alike. The message tells why."""


def classify(
    cells: Mapping[str, pa.Array], known: Mapping[str, TableColumn]
) -> tuple[dict[str, TableColumn], dict[str, str]]:
    """How to read each column that is of use, and why each other one is not. The `known` stay as they are."""
    columns = dict(known)
    ignored = {}
    for name in sorted(cells.keys() - known.keys()):
        try:
            columns[name] = _column(name, _sample(cells[name]), slot=len(columns) % ATTRIBUTE_SLOTS)
        except _Useless as reason:
            ignored[name] = str(reason)
    return columns, ignored


def is_title(name: str) -> bool:
    return _TITLE.fullmatch(normalized(name)) is not None


def _sample(cells: pa.Array) -> pa.Array:
    filled = cells.drop_null()
    if len(filled) <= _SAMPLED_CELLS:
        return filled
    # Not evenly spaced, as neighbouring ids are often those that share a value.
    golden_ratio = (5**0.5 - 1) / 2
    runs = np.unique((np.arange(_SAMPLED_CELLS // 4) * golden_ratio % 1 * (len(filled) // 4)).astype(int))
    return filled.take((4 * runs[:, None] + np.arange(4)).ravel())


def _column(name: str, cells: pa.Array, slot: int) -> TableColumn:
    column = TableColumn(kind=TEXT, slot=slot, separator="", edges=[])
    if is_title(name) and len(cells):
        return column
    found = values.categories(cells)
    if not len(found.text):
        raise _Useless("blank")
    if _share(cells, r"^\W*((https?:)?//|www\.)|(?i:\.(jpe?g|png|gif|webp|html?)\W*$)") > 0.5:
        raise _Useless("links")
    if len(cells.unique()) == 1 < len(cells):
        raise _Useless("constant")

    numbers = values.numbers(found.text)
    numbers = numbers[np.isfinite(numbers)]
    is_numeric = len(numbers) >= _MOST * len(found.text)
    if is_numeric and _are_measures(name, found, numbers, len(cells)):
        quantiles = np.arange(1, FINE_BINS) / FINE_BINS
        return column | {"kind": NUMBER, "edges": np.quantile(numbers, quantiles, method="lower").tolist()}

    separator = _separator(cells, found)
    if separator:
        found = values.categories(cells, separator)
    has_words = _share(found.text, rf"\pL\S*\s+\S|{values.UNSPACED}") > 0.5
    repeated = _repeated_share(found.text)
    is_prose = pc.mean(pc.utf8_length(found.text)).as_py() > 60
    if name.endswith(":token_seq") or (has_words and (repeated < 0.5 or is_prose)):
        return column
    if repeated < 1 - _MOST:
        raise _Useless("all distinct")
    return column | {
        "kind": LIST if len(found.text) > 1.05 * len(cells) else CATEGORY,
        "separator": separator,
    }


def _are_measures(name: str, found: values.Values, numbers: np.ndarray, cells: int) -> bool:
    """Whether numbers that lie near each other mean similar things, which is not so for ids."""
    are_whole = _share(found.text, r"^-?\d+$") * len(found.text) >= len(numbers)
    if not are_whole and len(numbers) > 4 * cells:
        raise _Useless("vectors, which --item-vectors takes")
    if _CODE.fullmatch(normalized(name)):
        return False
    return not are_whole or _MEASURE.search(normalized(name)) is not None


def _separator(cells: pa.Array, whole: values.Values) -> str:
    """The mark that splits many combinations into fewer values, which repeat. Empty if none does."""
    for separator in _OCCASIONAL_SEPARATORS:
        if _share(whole.text, separator) < 1 - _MOST:
            continue
        parts = values.categories(cells, separator).text
        if len(parts.unique()) < len(whole.text.unique()) and _repeated_share(parts) > 0.75:
            return separator
    return ""


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.match_substring_regex(text, pattern).true_count / len(text))


def _repeated_share(text: pa.Array) -> float:
    """The share of the values that equal another."""
    counts = text.value_counts().field("counts").to_numpy()
    return float(counts[counts > 1].sum() / max(1, len(text)))
