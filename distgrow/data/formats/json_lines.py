"""JSON Lines: only the wanted fields are parsed, and without a guess that could change an id."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from distgrow.data import columns, nested
from distgrow.data.columns import Wanted
from distgrow.data.formats import Batch, lines
from distgrow.data.id_values import UNTYPED
from distgrow.data.sources import Source
from distgrow.errors import UserError

_DECIMAL = pa.decimal128(38, 18)
_SAMPLED_LINES = 1000  # lines that say which fields there are
FieldPath = tuple[str, ...]  # as in `Field`


class _DecimalText(str):
    """A decimal number as it was written, with all its digits."""


_LEAF_TYPES = {int: pa.int64(), bool: pa.bool_(), _DecimalText: _DECIMAL}


class JsonReader:
    """A reader of JSON Lines. The fields are those of its first lines."""

    def __init__(self, source: Source, first_block: bytes, wanted: Wanted) -> None:
        self._source = source
        objects, problems = _objects(first_block, _SAMPLED_LINES)
        if len(problems) > len(objects):
            raise UserError(
                f"{source.name} is not JSON Lines, which has one object on each line: {problems[0]}."
            )
        self.fields = nested.fields_of(_type_of(objects, None, typed=True)) if objects else []
        if not self.fields:
            raise UserError(f"{source.name} has no fields.")
        chosen = columns.choose(self.fields, wanted, source.name)
        self._id_paths = [self.fields[chosen[role]].path for role in columns.ID_ROLES if role in chosen]

    def batches(self, indices: Sequence[int], sample: bool = False) -> Iterator[Batch]:
        paths = [self.fields[index].path for index in indices]
        for block in lines.blocks(self._source):
            yield _by_pyarrow(block, paths, self._id_paths) or _as_written(block, paths)


def _objects(block: bytes, most: int | None = None) -> tuple[list[dict[str, Any]], list[str]]:
    """The lines that are objects, and what is wrong with each of the others."""
    objects = []
    problems = []
    filled_lines = (line for line in io.BytesIO(block) if not line.isspace())
    for line in itertools.islice(filled_lines, most):
        value = None
        with suppress(ValueError, RecursionError):
            value = json.loads(line, parse_float=_DecimalText)
        if isinstance(value, dict):
            objects.append(value)
        else:
            problems.append(f"the line {line.decode().strip()[:80]!r} is no JSON object")
    return objects, problems


def _type_of(values: list[Any], paths: list[FieldPath] | None, typed: bool) -> pa.DataType:
    """A type for these values, with only the fields on `paths`, if given. Leaves are text unless `typed`."""
    if any(isinstance(value, list) for value in values):
        elements = [element for value in values for element in _as_list(value)]
        return pa.list_(_type_of(elements, paths, typed))
    records = [value for value in values if isinstance(value, dict)]
    if paths is None:
        names = [name for record in records for name in record]
    else:
        names = [path[0] for path in paths if path]
    fields = {}
    for name in dict.fromkeys(names):
        below = None if paths is None else [path[1:] for path in paths if path[:1] == (name,)]
        fields[name] = _type_of([record.get(name) for record in records], below, typed)
    if fields:
        return pa.struct(fields)
    if not typed:
        return UNTYPED
    first = next((value for value in values if value is not None), "")
    return _LEAF_TYPES.get(type(first), pa.string())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_pyarrow(block: bytes, paths: list[FieldPath], id_paths: list[FieldPath]) -> Batch | None:
    """The fast way, for fields that keep the type of their first values. None if they do not."""
    first_objects, _ = _objects(block, _SAMPLED_LINES)
    schema = pa.schema(_type_of(first_objects, paths, typed=True))
    if any(field.dtype == _DECIMAL and field.path in id_paths for field in nested.fields_of(schema)):
        return None  # the ids 1.5 and 1.50 would merge
    read = pyarrow.json.ReadOptions(block_size=lines.MAX_LINE_BYTES)
    parse = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(block), read, parse)
    except pa.ArrowInvalid:
        return None
    return Batch([table[path[0]] for path in paths])


def _as_written(block: bytes, paths: list[FieldPath]) -> Batch:
    """The slow way, with every value as text: for numbers among text, huge numbers, and malformed lines."""
    objects, problems = _objects(block)
    dtype = _type_of(objects, paths, typed=False)
    rows = pa.chunked_array([[_fitted(each, dtype) for each in objects]], dtype)
    table = pa.Table.from_struct_array(rows)
    return Batch([table[path[0]] for path in paths], len(problems), problems[0] if problems else "")


def _fitted(value: Any, dtype: pa.DataType) -> Any:
    """A JSON value in the shape of `dtype`, with text at its leaves and null where it has another shape."""
    if value is None:
        return None
    if pa.types.is_list(dtype):
        return [_fitted(element, dtype.value_type) for element in _as_list(value)]
    if pa.types.is_struct(dtype) != isinstance(value, dict):
        return None
    if isinstance(value, dict):
        return {field.name: _fitted(value.get(field.name), field.type) for field in dtype}
    return str(value).encode(errors="backslashreplace")
