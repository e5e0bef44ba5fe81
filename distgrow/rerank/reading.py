"""Logged lists, through the same reader as logs of events."""

import pyarrow as pa

from distgrow.data import columns, reader, times
from distgrow.errors import UserError

NEEDED, FURTHER = ("list", "position", "item"), ("user", "query", "score", "time")
ROLES = (*NEEDED, "feedback", *FURTHER)


def read_lists(
    source: reader.Log, feedback: bool, time_format: str | None = None, **named: str | int | None
) -> pa.Table:
    """A column for each role that is there. `named` takes `list_column` and the like."""
    if unknown := set(named) - {f"{role}_column" for role in ROLES}:
        raise UserError(f"Lists have no option {unknown.pop()!r}.")
    usual: dict[str, str | None] = dict.fromkeys([*NEEDED, *["feedback"] * feedback]) | dict.fromkeys(
        FURTHER, columns.IF_THERE
    )
    given = {role: named.get(f"{role}_column") for role in usual}
    table = reader.read(
        source, {role: usual[role] if name is None else str(name) for role, name in given.items()}
    )
    table = reader.without_blank_rows(table)
    if "time" in table.column_names:
        table = table.set_column(
            table.column_names.index("time"), "time", times.parse(table["time"], time_format)
        )
    return table
