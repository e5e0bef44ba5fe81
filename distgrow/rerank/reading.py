"""Logged lists, through the same reader as logs of events."""

from collections.abc import Mapping

import pyarrow as pa

from distgrow.data import account, columns, preparing, reader, times
from distgrow.data.prepared import Prepared
from distgrow.data.request import ReadRequest, checked_separator
from distgrow.options.reading import ListOptions, Log

_NEEDED_ROLES = ("list", "position", "item")
_OPTIONAL_ROLES = ("user", "query", "score", "time")


def read_lists(source: Log, feedback: bool, options: ListOptions | None = None) -> pa.Table:
    """A table with a column for each role that the lists have. With `feedback`, they must have that too."""
    options = options or {}
    time_format = options.get("time_format")
    roles = _column_of_each_role(feedback, options)
    table = reader.read(
        source, columns.Wanted(roles, checked_separator(options.get("separator")), time_format)
    )
    if "time" not in table.column_names:
        return table
    time = times.only_way(times.of_table(table, time_format))
    other_roles = [role for role in roles if role in table.column_names and role != "time"]
    return table.select(other_roles).append_column("time", time)


def read_history(options: ListOptions, keep_duplicates: bool = False) -> Prepared | None:
    """The users' earlier events, if they are given. The options that name columns are for the lists alone."""
    log = options.get("history")
    if log is None:
        return None
    request = ReadRequest(log, time_format=options.get("time_format"), separator=options.get("separator"))
    events = preparing.prepare(request, keep_duplicates=keep_duplicates)
    account.announce(events)
    return events


def _column_of_each_role(feedback: bool, options: Mapping[str, object]) -> dict[str, str | None]:
    """As `columns.Wanted` takes them."""
    roles: dict[str, str | None] = dict.fromkeys(_NEEDED_ROLES)
    if feedback:
        roles["feedback"] = None
    roles |= dict.fromkeys(_OPTIONAL_ROLES, columns.IF_THERE)
    for role in roles:
        column = options.get(f"{role}_column")
        if column is not None:
            roles[role] = str(column)
    return roles
