"""What a report calls each item of an item table."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.id_values import TEXT
from distgrow.data.item_table import kinds
from distgrow.data.item_table.values import BETWEEN_VALUES
from distgrow.data.prepared import TableColumn

_TELLING_COLUMNS = 2  # that make a name where there is no title
_LONGEST_NAME = 200  # characters
_SAMPLED_CELLS = 20_000


def item_columns(cells: Mapping[str, pa.Array], columns: Mapping[str, TableColumn]) -> dict[str, pa.Array]:
    """`name`, which is null for an item that has none, or nothing if no item has one."""
    candidates = [_shown(cells[name]) for name in columns if kinds.is_title(name)]
    others = [name for name in columns if not kinds.is_title(name) and columns[name]["kind"] != kinds.NUMBER]
    letters = {name: _distinct_letters(cells[name]) for name in others}
    telling = sorted(filter(letters.get, others), key=lambda name: -letters[name])[:_TELLING_COLUMNS]
    if telling:
        candidates.append(_side_by_side([_shown(cells[name]) for name in telling]))
    return {"name": pc.coalesce(*candidates)} if candidates else {}


def _distinct_letters(cells: pa.Array) -> int:
    """How much a column tells a reader: more with many values, and nothing with codes."""
    sample = cells.drop_null()[:_SAMPLED_CELLS].unique()
    letters = pc.utf8_length(pc.replace_substring_regex(_shown(sample), r"\PL+", ""))
    return int(pc.sum(letters, min_count=0).as_py())


def _shown(cells: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(pc.replace_substring(cells, BETWEEN_VALUES, ", "), 0, _LONGEST_NAME)


def _side_by_side(parts: list[pa.Array]) -> pa.Array:
    joined = pc.binary_join_element_wise(*parts, pa.scalar(" · ", TEXT))
    return pc.coalesce(joined, *parts)
