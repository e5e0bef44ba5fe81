"""JSON Lines: some fields of a block of lines, without a guess that could change an id."""

import codecs
import io
import itertools
import json
from typing import Any

import pyarrow as pa
import pyarrow.json

from distgrow.data import ids
from distgrow.data.text import LONGEST_LINE, TOO_LONG
from distgrow.errors import UserError

_DECIMAL = pa.decimal128(38, 18)
_SAMPLED = 1000  # lines that say which fields there are


def _objects(block: bytes, most: int | None = None) -> list[dict[str, Any]]:
    lines = itertools.islice((line for line in io.BytesIO(block) if not line.isspace()), most)
    try:
        found = [json.loads(line, parse_float=_Written) for line in lines]
    except (ValueError, RecursionError) as error:
        raise pa.ArrowInvalid(f"a line is not JSON ({error})") from error
    if not all(isinstance(each, dict) for each in found):
        raise pa.ArrowInvalid("each line must be one JSON object")
    return found


class _Written(str):
    """A decimal number, with all its digits."""


def fields(block: bytes, source: str) -> list[str]:
    if not (names := list(dict.fromkeys(name for each in _objects(block, _SAMPLED) for name in each))):
        raise UserError(f"{source} has no fields.")
    return names


def parse(block: bytes, names: dict[str, str]) -> pa.Table:
    """A column for each role. Fields that keep the type of their first values are left to pyarrow."""
    block = block.removeprefix(codecs.BOM_UTF8)
    sample, kinds = _objects(block, _SAMPLED), {}
    for name in names.values():
        value = next((each[name] for each in sample if each.get(name) is not None), "")
        kinds[name] = {
            int: pa.int64(),
            bool: pa.bool_(),
            _Written: _DECIMAL,
            list: pa.list_(pa.float64()),
        }.get(type(value), pa.string())
    options = pyarrow.json.ParseOptions(pa.schema(kinds), unexpected_field_behavior="ignore")
    try:
        if _DECIMAL not in [kinds[name] for role, name in names.items() if role in ("user", "item")]:
            table = pyarrow.json.read_json(
                pa.BufferReader(block), pyarrow.json.ReadOptions(block_size=LONGEST_LINE), options
            )
            return pa.table({role: table[name] for role, name in names.items()})
    except pa.ArrowInvalid as error:
        if TOO_LONG in str(error):
            raise
    rows = _objects(block)  # numbers among text, or beyond 63 bits: every value as it is written
    return pa.table(
        {
            role: pa.array([None if (x := row.get(name)) is None else str(x) for row in rows], ids.TEXT).cast(
                ids.UNTYPED
            )
            for role, name in names.items()
        }
    )
