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
_SAMPLED_RUN = 20
_MOST = 0.9  # of a column's values; the others may be typos or remarks
_OCCASIONAL_SEPARATORS = (";", ",", "/")  # these also occur within values
# Columns by their names. Whole numbers are codes or measures, and their values do not tell which.
_TITLE = re.compile(r"(item|product|article|movie|book|track|song|video|prod|display)?(title|name)")
_CODE = re.compile(r"(^|[\W_])(ids?|no|nr|key|sku|ean|upc|gtin|isbn\d*)\b|codes?\b")
_MEASURE = re.compile(
    r"price|cost|amount|year|date|weight|width|height|length|depth|size|volume|(?<!ac)count(?![ry])|quantity|"
    r"qty|stock|rating|stars|score|rank|duration|runtime|minutes|pages|(^|[\W_])age"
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
    # In runs, since an item's variants have neighbouring ids, and some values are only theirs.
    starts = np.linspace(0, len(filled) - _SAMPLED_RUN, _SAMPLED_CELLS // _SAMPLED_RUN).astype(np.int64)
    return filled.take((starts[:, None] + np.arange(_SAMPLED_RUN)).ravel())


def _column(name: str, cells: pa.Array, slot: int) -> TableColumn:
    column = TableColumn(kind=TEXT, slot=slot, separator="", edges=[])
    if is_title(name) and len(cells):
        return column
    found = values.categories(cells)
    if not len(found.text):
        raise _Useless("blank")
    if _share(cells, r"^\W*((https?:)?//|www\.)|(?i:\.(jpe?g|png|gif|webp|html?)\W*$)") > 0.5:
        raise _Useless("links")
    if len(cells) > 1 and _is_constant(found, len(cells)):
        raise _Useless("constant")

    numbers = values.numbers(found.text)
    numbers = numbers[np.isfinite(numbers)]
    is_numeric = len(numbers) >= _MOST * len(found.text)
    if is_numeric and _are_measures(name, found, len(numbers), len(cells)):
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


def _is_constant(found: values.Values, cells: int) -> bool:
    """Whether every cell has the same values."""
    pairs = pa.table({"row": found.row, "text": found.text}).group_by(["row", "text"]).aggregate([])
    return len(pairs) == cells * len(found.text.unique())


def _are_measures(name: str, found: values.Values, numbers: int, cells: int) -> bool:
    """Whether numbers that lie near each other mean similar things, which is not so for ids."""
    are_whole = pc.match_substring_regex(found.text, r"^-?\d+$").true_count >= numbers
    if not are_whole and numbers > 4 * cells:
        raise _Useless("vectors, which --item-vectors takes")
    if _CODE.search(name):
        return False
    if not are_whole or _MEASURE.search(name):
        return True
    return 1 - _MOST < _repeated_share(found.text) < 0.5  # too varied for categories, and yet no key


def _separator(cells: pa.Array, whole: values.Values) -> str:
    """The mark that splits paths, or many combinations, into values that repeat. Empty if none does."""
    for separator in _OCCASIONAL_SEPARATORS:
        share = _share(whole.text, separator)
        if share < 1 - _MOST:
            continue
        parts = values.categories(cells, separator).text
        has_fewer_values = len(parts.unique()) < len(whole.text.unique())
        if (has_fewer_values or share > _MOST) and _repeated_share(parts) > 0.75:
            return separator
    return ""


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.match_substring_regex(text, pattern).true_count / len(text))


def _repeated_share(text: pa.Array) -> float:
    """The share of the values that equal another."""
    counts = text.value_counts().field("counts").to_numpy()
    return float(counts[counts > 1].sum() / max(1, len(text)))
