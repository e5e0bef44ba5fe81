"""Read an item table as text. Every format then gives the same cells, and every item has one row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import columns, compatibility, id_values, ids, nested, reader
from distgrow.data.arrays import offsets_of, owners
from distgrow.data.columns import REST, Precedent, Wanted
from distgrow.data.id_values import TEXT, UNDECODED
from distgrow.data.item_table.values import BETWEEN_VALUES, without_blanks
from distgrow.data.sources import Log
from distgrow.errors import UserError

_LONGEST_CELL = 2000  # characters
_FIRST_COLUMN = columns.name_by_position(0)  # of a file with no header


class ItemTable(NamedTuple):
    """Some items, and what a table says of them."""

    ids: pa.Array  # sorted
    # By column: [items] text, or null for a blank. `BETWEEN_VALUES` joins the values of a list.
    cells: dict[str, pa.Array]


def read_table(
    source: Log, known_ids: pa.Array, log_columns: Sequence[str], separator: str | None
) -> ItemTable:
    """Read a table that has some of the `known_ids`. `log_columns` name the log's item column."""
    problem = None
    # A precedent's names win over the usual ones. The first column with some known ids is taken.
    for id_names in (log_columns, ["id"], [_FIRST_COLUMN]):
        wanted = Wanted(
            {"item": None, REST: None}, precedent=Precedent({"item": id_names}, separator=separator)
        )
        try:
            chunks = list(reader.strict_chunks(source, wanted, explode=False))
        except columns.UnclearColumn:
            continue
        raw_ids = reader.concatenate([chunk.select(["item"]) for chunk in chunks])["item"]
        codes, item_ids = ids.encode(raw_ids, "item")
        is_known = ids.IdIndex(known_ids).find(item_ids) >= 0
        if _FIRST_COLUMN in id_names and not np.isin(codes[:1], np.flatnonzero(is_known)).any():
            continue  # the first line may be a header
        compatibility.check_spelling(known_ids, item_ids, "item", "the log")
        if is_known.any():
            return ItemTable(item_ids, _cells_by_item(chunks, codes))
        problem = problem or _nothing_in_common(item_ids, known_ids)
    raise problem or UserError(
        "It is not clear which column of the item table has the ids. "
        "Give that column the name that it has in the log, or call it `id`."
    )


def _nothing_in_common(item_ids: pa.Array, known_ids: pa.Array) -> UserError:
    if not len(item_ids):
        return UserError("The item table has no ids: it has no rows, or its item column is blank.")
    return UserError(
        f"None of the item table's ids is in the log. They look like {str(item_ids[0])!r}, "
        f"and the log's like {str(known_ids[0])!r}."
    )


def _cells_by_item(chunks: list[pa.Table], codes: np.ndarray) -> dict[str, pa.Array]:
    """`codes` [rows] has each row's item, or −1. A column that some files lack is blank in their rows."""
    cells = {}
    for role in dict.fromkeys(role for chunk in chunks for role in chunk.column_names if role != "item"):
        name = role.removeprefix(REST)
        parts = [
            _as_text(chunk[role], name) if role in chunk.column_names else pa.nulls(len(chunk), TEXT)
            for chunk in chunks
        ]
        cells[name.strip().lower()] = _one_row_each(pa.concat_arrays(parts), codes)
    return cells


def _as_text(column: pa.ChunkedArray, name: str) -> pa.Array:
    """A column of any type as cells. One that has no text, such as images, is blank."""
    if nested.is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        elements = _as_text(pc.list_flatten(column), name)
        return _joined(elements, owners(lengths), len(column))
    if pa.types.is_struct(column.type):  # in a list; `name` is the dotted path to one of its members
        member = next((part for part in name.split(".")[::-1] if part in column.type.names), 0)
        return _as_text(pc.struct_field(column, [member]), name)
    try:
        text = id_values.plain(column).cast(TEXT).combine_chunks()
    except pa.ArrowException:
        return pa.nulls(len(column), TEXT)
    text = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 0, _LONGEST_CELL), UNDECODED, "\ufffd")
    return without_blanks(text)


def _one_row_each(cells: pa.Array, codes: np.ndarray) -> pa.Array:
    """An item with several rows has the distinct values of them all, whatever their order."""
    rows = pa.table({"item": codes, "cell": cells}).filter(codes >= 0)
    items = int(codes.max()) + 1
    if len(rows) == items:
        return rows.sort_by("item")["cell"].combine_chunks()
    rows = rows.group_by(["item", "cell"]).aggregate([])
    rows = rows.sort_by([("item", "ascending"), ("cell", "ascending")])
    return _joined(rows["cell"].combine_chunks(), rows["item"].to_numpy(), items)


def _joined(values: pa.Array, row: np.ndarray, rows: int) -> pa.Array:
    """[rows]: a cell of each row's values. `row` [values] does not fall."""
    lengths = np.bincount(row[values.is_valid().to_numpy(zero_copy_only=False)], minlength=rows)
    lists = pa.LargeListArray.from_arrays(
        offsets_of(lengths), values.drop_null(), mask=pa.array(lengths == 0)
    )
    return pc.binary_join(lists, pa.scalar(BETWEEN_VALUES, TEXT))
