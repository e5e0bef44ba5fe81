"""Lists and records. A field is a leaf of a column, and a list gives a row for each of its elements."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import owners
from distgrow.data.columns import Field
from distgrow.errors import UserError

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, _LIST_TYPES) and not pa.types.is_map(dtype)


def fields_of(
    schema: Iterable[pa.Field], parents: tuple[str, ...] = (), repeated: bool = False
) -> list[Field]:
    """The leaves of a schema, or of a record that lies below `parents`."""
    found = []
    for column in schema:
        path = (*parents, column.name)
        dtype = column.type
        in_list = repeated or is_list(dtype)
        while is_list(dtype):
            dtype = dtype.value_type
        if pa.types.is_struct(dtype):
            found += fields_of(dtype, path, in_list)
        else:
            found.append(Field(path, in_list, dtype))
    return found


def leaves(column: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """The values of each of a column's fields."""
    if is_list(column.type):
        return leaves(pc.list_flatten(column))
    if pa.types.is_struct(column.type):
        return [leaf for child in column.flatten() for leaf in leaves(child)]
    return [column]


def member(column: pa.ChunkedArray, field: Field) -> pa.ChunkedArray:
    """A field's values, from its top-level column. A field in a list gives that list."""
    for name in field.path[1:]:
        if is_list(column.type):
            break
        column = pc.struct_field(column, [name])
    return column


def exploded(
    columns: Sequence[pa.ChunkedArray], fields: Sequence[Field]
) -> tuple[list[pa.ChunkedArray], int]:
    """The fields' values with a row for each element, and the number of empty lists.

    `columns` has each field's top-level column. Lists in one row are read side by side.
    """
    values = list(columns)
    remaining_paths = [list(field.path[1:]) for field in fields]
    empty_lists = 0
    while True:  # each round takes away one level of lists
        for index, path in enumerate(remaining_paths):
            while path and pa.types.is_struct(values[index].type):
                values[index] = pc.struct_field(values[index], [path.pop(0)])
        lists = [index for index, column in enumerate(values) if is_list(column.type)]
        if not lists:
            return values, empty_lists

        first, *others = lists
        lengths = _list_lengths(values[first])
        for other in others:
            if not np.array_equal(_list_lengths(values[other]), lengths):
                raise UserError(
                    f"The lists of {fields[first].name!r} and {fields[other].name!r} differ in length, "
                    "so their elements cannot be paired."
                )
        empty_lists += int(np.count_nonzero(lengths == 0))
        row_of_element = owners(lengths)
        for index, column in enumerate(values):
            values[index] = pc.list_flatten(column) if index in lists else _take(column, row_of_element)


def _list_lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()


def _take(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    # Repeated text may outgrow 32-bit offsets, and views have no `take`.
    if pa.types.is_string(column.type) or pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    return column.take(rows)
