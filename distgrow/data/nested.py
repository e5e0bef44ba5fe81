"""Lists and records. A field is a leaf of a column, and a list gives a row for each of its elements."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import owners
from distgrow.data.columns import Field
from distgrow.errors import UserError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def fields_of(schema: Iterable[pa.Field], above: tuple[str, ...] = (), repeated: bool = False) -> list[Field]:
    found = []
    for column in schema:
        path = (*above, column.name)
        kind = column.type
        in_list = repeated or is_list(kind)
        while is_list(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            found += fields_of(kind, path, in_list)
        else:
            found.append(Field(path, in_list, kind))
    return found


def leaves(column: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """The values of each of a column's fields."""
    if is_list(column.type):
        return leaves(pc.list_flatten(column))
    if pa.types.is_struct(column.type):
        return [leaf for member in column.flatten() for leaf in leaves(member)]
    return [column]


def member(column: pa.ChunkedArray, field: Field) -> pa.ChunkedArray:
    """A field's values, with a list for each row if the field is one."""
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
    paths = [list(field.path[1:]) for field in fields]
    empty = 0
    while True:
        for at, path in enumerate(paths):
            while path and pa.types.is_struct(values[at].type):
                values[at] = pc.struct_field(values[at], [path.pop(0)])
        lists = [at for at, column in enumerate(values) if is_list(column.type)]
        if not lists:
            return values, empty
        lengths = _lengths(values[lists[0]])
        for at in lists[1:]:
            if not np.array_equal(_lengths(values[at]), lengths):
                both = f"{fields[lists[0]].name!r} and {fields[at].name!r}"
                raise UserError(f"The lists of {both} differ in length, so their elements cannot be paired.")
        empty += int(np.count_nonzero(lengths == 0))
        rows = owners(lengths)
        values = [
            pc.list_flatten(x) if at in lists else _takeable(x).take(rows) for at, x in enumerate(values)
        ]


def _lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()


def _takeable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Repeated text may outgrow 32-bit offsets, and views have no `take`."""
    is_text = pa.types.is_string(column.type) or pa.types.is_string_view(column.type)
    return column.cast(pa.large_string()) if is_text else column
