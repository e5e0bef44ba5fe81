"""The item table: a shop's export of its items, as tokens and as a vector for each item.

    reading    a file's columns as text, with one row for each item
    values     a column's text as categories, words or numbers
    kinds      which of those a column holds, if any
    tokens     the values as weighted hashes
    names      what a report calls each item

Prepared data keeps the text of the columns that are used, so that a later table can add and replace rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from distgrow.data import ids, vectors
from distgrow.data.item_table import kinds, names, tokens
from distgrow.data.item_table.reading import ItemTable, read_table
from distgrow.data.prepared import Prepared, TableNotes

__all__ = ["ItemTable", "read_table", "stored_in", "with_tables"]

_PREFIX = "table."  # of the table's own columns among those of `Prepared.items`


def stored_in(data: Prepared) -> list[ItemTable]:
    """The data's own table, or an empty list."""
    if "in_table" not in data.items.column_names:
        return []
    rows = data.items.select([name for name in data.items.column_names if _is_as_given(name)])
    rows = rows.filter(data.items["in_table"])
    cells = {name.removeprefix(_PREFIX): rows[name].combine_chunks() for name in rows.column_names[1:]}
    return [ItemTable(rows["id"].combine_chunks(), cells)]


def _is_as_given(name: str) -> bool:
    return name == "id" or name.startswith(_PREFIX)


def with_tables(data: Prepared, tables: Sequence[ItemTable], folder: Path | None) -> Prepared:
    """The data with the tables' items in its catalog. A later table's rows replace those of an earlier one.

    A column that the data's notes have already keeps its kind, its bins and its slot, and so its tokens.
    """
    in_log = np.zeros(len(data.items), bool)
    in_log[data.item] = True
    ids_in_log = data.item_ids.filter(in_log)
    notes = data.notes.copy()
    notes["read"] = data.counts_as_read()
    data = vectors.extend_catalog(data, [table.ids for table in tables], vectors.stored_in(data), folder)

    index = ids.IdIndex(data.item_ids)
    codes = [index.find(table.ids) for table in tables]
    in_table = np.zeros(len(data.items), bool)
    in_table[np.concatenate(codes)] = True
    cells = _merged(tables, codes, len(data.items))
    columns, ignored = kinds.classify(cells, notes["table"]["columns"] if notes["table"] else {})
    with_row = int(in_table[index.find(ids_in_log)].sum())
    notes["table"] = TableNotes(
        items=int(in_table.sum()),
        in_log=with_row,
        missing=len(ids_in_log) - with_row,
        columns=columns,
        ignored=ignored,
    )

    added = {"in_table": pa.array(in_table)}
    added |= names.item_columns(cells, columns)
    added |= tokens.item_columns(cells, columns, len(data.items))
    added |= {_PREFIX + name: cells[name] for name in columns}
    items = data.items
    for name, column in added.items():
        items = items.append_column(name, column)
    return replace(data, items=items, notes=notes)


def _merged(tables: Sequence[ItemTable], codes: list[np.ndarray], items: int) -> dict[str, pa.Array]:
    """Each column's cell for every item of the catalog, from the last table that has both."""
    merged = {}
    for name in dict.fromkeys(name for table in tables for name in table.cells):
        row_of_item = np.full(items, -1)
        parts: list[pa.Array] = []
        for table, table_codes in zip(tables, codes, strict=True):
            if name in table.cells:
                row_of_item[table_codes] = sum(map(len, parts)) + np.arange(len(table_codes))
                parts.append(table.cells[name])
        merged[name] = pa.concat_arrays(parts).take(pa.array(row_of_item, mask=row_of_item < 0))
    return merged
