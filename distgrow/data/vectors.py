"""Vectors that describe items, such as text embeddings. They become the column `vector` of the items."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from distgrow.data import columns, ids, nested, reader
from distgrow.data.arrays import chunk_slices
from distgrow.data.filters import renumbered
from distgrow.data.numeric import numbers
from distgrow.data.prepared import Prepared
from distgrow.data.sources import Log
from distgrow.errors import UserError
from distgrow.host_memory import large_array

_ROWS = 1 << 16  # converted at a time
Described = tuple[pa.Array, np.ndarray]  # ids, and their unit vectors in fp16


def read_vectors(source: Log, column: str | None = None) -> Described:
    """From a table with an item column, and either a column of lists or a column for each number."""
    roles = {"item": None, columns.REST: None} if column is None else {"item": None, "vector": column}
    names = []
    parts = []
    for table in reader.whole_chunks(source, columns.Wanted(roles), explode=False):
        names.append(table.select(["item"]))
        parts += [_unit(_matrix(table[some])) for some in chunk_slices(len(table), _ROWS)]
    if not parts or len({part.shape[1] for part in parts}) > 1:
        raise UserError("The item vectors must all have one length, and there must be some.")
    codes, known = ids.encode(reader.read(names, columns.Wanted({"item": None}))["item"], "item")
    if not len(known):
        raise UserError("The item vectors have no ids: their item column is blank.")
    if len(known) < np.count_nonzero(codes >= 0):
        raise UserError(f"Item {known[np.bincount(codes[codes >= 0]).argmax()]} has more than one vector.")
    vectors, done = _zeros(len(known) + 1, parts[0].shape[1]), 0
    for part in parts:
        vectors[codes[done : done + len(part)]], done = part, done + len(part)
    return known, vectors[:-1]


def _zeros(rows: int, width: int) -> np.ndarray:
    return large_array(rows * width, np.float16).reshape(rows, width)


def _matrix(table: pa.Table) -> np.ndarray:
    others = table.drop_columns("item")
    lists = [name for name in others.column_names if nested.is_list(others[name].type)]
    if len(lists) > 1:
        both = " and ".join(repr(name.removeprefix(columns.REST)) for name in lists)
        raise UserError(f"{both} could each be the item vectors. Choose with --vector-column.")
    if not others.num_columns or (not lists and "vector" in others.column_names):
        raise UserError("The item vectors need one column of lists, or a column for each number.")
    if not lists:
        return np.stack([numbers(others[name], f"vectors' {name[1:]!r}") for name in others.column_names], 1)
    column = others[lists[0]].combine_chunks()
    if column.null_count or len(column.value_lengths().unique()) > 1:
        raise UserError("The item vectors must all have one length. Leave out the items that have none.")
    return numbers(pa.chunked_array([column.flatten()]), "vector").reshape(len(table), -1)


def _unit(matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise UserError(
            "An item vector has a blank, NaN or infinite number. Leave out the items that have none."
        )
    return (matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-30)).astype(np.float16)


def described(data: Prepared) -> list[Described]:
    return [] if data.vectors is None else [(data.item_ids, data.vectors)]


def with_items(data: Prepared, more: list[pa.Array], given: list[Described], folder: Path | None) -> Prepared:
    """The catalog gains the `more` ids and the described ones. A later vector replaces an earlier one."""
    if len({vectors.shape[1] for _, vectors in given}) > 1:
        raise UserError("The new item vectors are not as long as those that the data already has.")
    (ours, *others), known = ids.united(data.item_ids, [*more, *(names for names, _ in given)], "item")
    items = {"id": known}
    if given:
        matrix = _zeros(len(known), given[0][1].shape[1])
        for theirs, (_, vectors) in zip(others[len(more) :], given, strict=True):
            for some in chunk_slices(len(theirs), _ROWS):
                has = vectors[some].any(1)
                matrix[theirs[some][has]] = vectors[some][has]
        items["vector"] = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
    same = known.type == data.item_ids.type and len(known) == len(ours)
    return replace(
        data, events=data.events if same else renumbered(data, ours, None, folder), items=pa.table(items)
    )
