"""Vectors that describe items, such as text embeddings. They become the column `vector` of the items."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgrow.data import columns, ids, nested, reader
from distgrow.data.arrays import chunk_slices
from distgrow.data.numeric import numbers
from distgrow.data.prepared import Prepared
from distgrow.data.sources import Log
from distgrow.data.subsets import recoded_events
from distgrow.errors import UserError
from distgrow.host_memory import large_array

_CHUNK_ROWS = 1 << 16  # converted at a time


class ItemVectors(NamedTuple):
    """Some items, and a vector for each."""

    ids: pa.Array  # sorted
    vectors: np.ndarray  # [items, width] in fp16, of length one, or zero for an item that has none


def read_vectors(source: Log, column: str | None = None) -> ItemVectors:
    """Read a table with an item column, and either a column of lists or a column for each number."""
    roles = {"item": None, columns.REST: None} if column is None else {"item": None, "vector": column}
    id_tables = []
    parts = []
    for table in reader.strict_chunks(source, columns.Wanted(roles), explode=False):
        id_tables.append(table.select(["item"]))
        for rows in chunk_slices(len(table), _CHUNK_ROWS):
            parts.append(_normalized(_matrix(table[rows])))
    if len({part.shape[1] for part in parts}) != 1:
        raise UserError("The item vectors must all have one length, and there must be some.")

    raw_ids = reader.concatenate(id_tables)["item"]
    codes, item_ids = ids.encode(raw_ids, "item")
    if not len(item_ids):
        raise UserError("The item vectors have no ids: their item column is blank.")
    if len(item_ids) < np.count_nonzero(codes >= 0):
        most_repeated = np.bincount(codes[codes >= 0]).argmax()
        raise UserError(f"Item {item_ids[most_repeated]} has more than one vector.")

    vectors = _zeros(
        len(item_ids) + 1, parts[0].shape[1]
    )  # rows with no id, whose code is −1, go to the last
    start = 0
    for part in parts:
        vectors[codes[start : start + len(part)]] = part
        start += len(part)
    return ItemVectors(item_ids, vectors[:-1])


def _zeros(rows: int, width: int) -> np.ndarray:
    return large_array(rows * width, np.float16).reshape(rows, width)


def _matrix(table: pa.Table) -> np.ndarray:
    """[rows, width]: the numbers beside the item column."""
    table = table.drop_columns("item")
    list_names = [name for name in table.column_names if nested.is_list(table[name].type)]
    if len(list_names) > 1:
        listed = " and ".join(repr(name.removeprefix(columns.REST)) for name in list_names)
        raise UserError(f"{listed} could each be the item vectors. Choose with --vector-column.")
    if list_names:
        lists = table[list_names[0]].combine_chunks()
        if lists.null_count or len(lists.value_lengths().unique()) > 1:
            raise UserError("The item vectors must all have one length. Leave out the items that have none.")
        return numbers(pa.chunked_array([lists.flatten()]), "vector").reshape(len(lists), -1)

    if not table.num_columns or "vector" in table.column_names:
        raise UserError("The item vectors need one column of lists, or a column for each number.")
    dimensions = [
        numbers(table[name], f"vectors' {name.removeprefix(columns.REST)!r}") for name in table.column_names
    ]
    return np.stack(dimensions, 1)


def _normalized(matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise UserError(
            "An item vector has a blank, NaN or infinite number. Leave out the items that have none."
        )
    norms = np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-30)
    return (matrix / norms).astype(np.float16)


def stored_in(data: Prepared) -> list[ItemVectors]:
    """The data's own vectors, or an empty list."""
    return [] if data.vectors is None else [ItemVectors(data.item_ids, data.vectors)]


def extend_catalog(
    data: Prepared, more_ids: list[pa.Array], given: list[ItemVectors], folder: Path | None
) -> Prepared:
    """The data with the `given` vectors, and with their items and `more_ids` in its catalog."""
    if len({each.vectors.shape[1] for each in given}) > 1:
        raise UserError("The new item vectors are not as long as those that the data already has.")
    added_ids = [*more_ids, *(each.ids for each in given)]
    (own_codes, *added_codes), item_ids = ids.union(data.item_ids, added_ids, "item")
    items = {"id": item_ids}
    if given:
        matrix = _merged(given, added_codes[len(more_ids) :], len(item_ids))
        items["vector"] = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])

    codes_stay = item_ids.type == data.item_ids.type and len(item_ids) == len(own_codes)
    events = data.events if codes_stay else recoded_events(data, own_codes, None, folder)
    return replace(data, events=events, items=pa.table(items))


def _merged(given: list[ItemVectors], codes_of_each: list[np.ndarray], items: int) -> np.ndarray:
    """[items, width]. A later vector replaces an earlier one, unless it is zero."""
    matrix = _zeros(items, given[0].vectors.shape[1])
    for each, codes in zip(given, codes_of_each, strict=True):
        for rows in chunk_slices(len(codes), _CHUNK_ROWS):
            vectors = each.vectors[rows]
            is_nonzero = vectors.any(1)
            matrix[codes[rows][is_nonzero]] = vectors[is_nonzero]
    return matrix
