"""Logged lists, through the same reader as logs of events."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from distgrow.data import account, columns, preparing, reader, times
from distgrow.data.prepared import Prepared
from distgrow.data.request import checked_separator
from distgrow.data.sources import Log
from distgrow.errors import UserError

NEEDED = ("list", "position", "item")
FURTHER = ("user", "query", "score", "time")
ROLES = (*NEEDED, "feedback", *FURTHER)


def read_lists(
    source: Log,
    feedback: bool,
    time_format: str | None = None,
    separator: str | None = None,
    **named: str | int | None,
) -> pa.Table:
    """A column for each role that is there. `named` takes `list_column` and the like."""
    if unknown := set(named) - {f"{role}_column" for role in ROLES}:
        raise UserError(f"Lists have no option {unknown.pop()!r}.")
    roles: dict[str, str | None] = dict.fromkeys([*NEEDED, "feedback"] if feedback else NEEDED)
    roles |= dict.fromkeys(FURTHER, columns.IF_THERE)
    for role in roles:
        if (name := named.get(f"{role}_column")) is not None:
            roles[role] = str(name)
    table = reader.read(source, columns.Wanted(roles, checked_separator(separator), time_format))
    if "time" not in table.column_names:
        return table
    time = times.only_way(times.of_table(table, time_format))
    return table.select(
        [role for role in roles if role in table.column_names and role != "time"]
    ).append_column("time", time)


def read_history(log: Log, reading: Mapping[str, Any], keep_duplicates: bool = False) -> Prepared:
    """The users' events. Of the options for lists, those that name no column hold for it too."""
    request = preparing.ReadRequest(
        log, time_format=reading.get("time_format"), separator=reading.get("separator")
    )
    events = preparing.prepare(request, keep_duplicates=keep_duplicates)
    account.announce(events)
    return events
