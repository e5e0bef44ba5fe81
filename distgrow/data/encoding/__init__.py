"""Encode a log's ids and sort its events by user and time, in memory that does not grow with the log.

This is an external sort. Every stage is a set of tasks on a few million rows each, which an `Executor` runs
on threads or on a cluster's nodes:

    stage            a task for each    what it does
    1. read          source             reads chunks, and encodes each chunk's ids with codes of its own
    2. shuffle ids   chunk              sends its distinct ids to ranges that hold about equally many events
    3. encode ids    range of ids       sorts the range's ids from all chunks, which gives their final codes
    4. shuffle       chunk              gives its events the final codes, and sends each to its user's range
    5. sort          range of users     sorts the range's events by user and time, and drops duplicates

`chunks` has stage 1, `id_ranges` has stages 2 and 3, and `events` has stages 4 and 5.
"""

from collections import Counter
from collections.abc import Sequence

from distgrow.data import reader, times
from distgrow.data.encoding.chunks import ROLES, ChunkSource, StoredChunk, read_chunks
from distgrow.data.encoding.events import ShuffledChunk, shuffle_events, sort_ranges
from distgrow.data.encoding.id_ranges import EncodedIds, encode_ids
from distgrow.data.executor import Executor
from distgrow.data.prepared import Prepared, empty_notes
from distgrow.errors import UserError

NO_ID = "no user or no item"  # why a row is dropped


def encode_log(sources: Sequence[ChunkSource], executor: Executor, keep_duplicates: bool = False) -> Prepared:
    """The sources' events as prepared data."""
    chunks = read_chunks(sources, executor)
    _check_all_timed_or_none(chunks)
    reading = reader.Notes()
    for chunk in chunks:
        reading.add(chunk.notes)
    chunks = _non_empty(chunks)
    rows = sum(chunk.rows for chunk in chunks)
    time_reading = _time_reading(chunks)

    encoded = encode_ids(chunks, executor)
    _check_some_row_has_both_ids(encoded, reading)
    users = encoded["user"].table
    items = encoded["item"].table
    user_offsets = encoded["user"].range_offsets
    blank_rows = {role: encoded[role].blank_rows for role in ROLES}

    shuffled = shuffle_events(chunks, encoded, time_reading, executor)
    _check_no_blank_time(shuffled, encoded["user"])
    del chunks, encoded  # a stage's memory and files are freed with the last reference to its blocks

    ranges = sort_ranges(shuffled, user_offsets, keep_duplicates, executor)
    del shuffled
    events = executor.concatenate(each.events for each in ranges)
    counts = executor.concatenate(each.counts for each in ranges)
    users = users.append_column("events", counts["events"])

    duplicates = sum(each.duplicates for each in ranges)
    dropped = reading.dropped + Counter({NO_ID: rows - len(events) - duplicates})
    notes = empty_notes()
    notes["read"] = {"events": len(events) + duplicates, "users": len(users), "items": len(items)}
    notes["columns"] = reading.columns
    notes["names"] = reading.names
    notes["dates"] = None if time_reading is None else time_reading.date_order
    notes["blank"] = blank_rows
    notes["dropped"] = dict(dropped)
    notes["problem"] = reading.problem
    notes["duplicates"] = None if keep_duplicates else duplicates
    notes["types"] = sorted(reading.types)
    return Prepared(events, users, items, dropped.total(), notes)


def _check_all_timed_or_none(chunks: list[StoredChunk]) -> None:
    if len({chunk.time_summary is None for chunk in chunks}) > 1:
        raise UserError("Some of the log's files have a time column and some have none.")


def _non_empty(chunks: list[StoredChunk]) -> list[StoredChunk]:
    kept = [chunk for chunk in chunks if chunk.rows]
    if not kept:
        raise UserError("The log has no events.")
    return kept


def _time_reading(chunks: list[StoredChunk]) -> times.Reading | None:
    summaries = [chunk.time_summary for chunk in chunks if chunk.time_summary is not None]
    return times.common_reading(summaries) if summaries else None


def _check_some_row_has_both_ids(encoded: dict[str, EncodedIds], reading: reader.Notes) -> None:
    if len(encoded["user"].table):
        return
    emptiest = max(ROLES, key=lambda role: encoded[role].blank_rows)
    raise UserError(
        "The log has no events: every row lacks a user or an item. "
        f"The {emptiest} column is {reading.columns[emptiest][0]!r}, and --{emptiest}-column names another."
    )


def _check_no_blank_time(shuffled: list[ShuffledChunk], users: EncodedIds) -> None:
    faulty = [chunk for chunk in shuffled if chunk.blank_times]
    if not faulty:
        return
    count = sum(chunk.blank_times for chunk in faulty)
    user = users.table["id"][faulty[0].first_blank_user]
    raise UserError(f"{count:,} events have no time; the first is of user {user}. Fill or remove them.")
