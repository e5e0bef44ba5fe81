"""Number a log's ids and order its events, in memory that does not grow with the log.

Every stage is a set of tasks on a few million rows each, which threads or a cluster's nodes run:

1. A chunk of the log is read, and its ids are numbered within the chunk.
2. Its distinct ids are dealt into ranges, which a sample has made about equal in events.
3. Each range's ids, from all chunks, are sorted and numbered.
4. A chunk's events get those numbers, and are dealt to their users' ranges.
5. Each range's events are put in order of user and time, and exact duplicates are left out.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import duplicates, ids, reader, sources, spill, times
from distgrow.data.arrays import offsets_of, owners, stable_order
from distgrow.data.prepared import Prepared
from distgrow.data.spill import BlockRef, SpillStore
from distgrow.errors import UserError
from distgrow.host_memory import reuse_memory
from distgrow.storage import files

ROLES = ("user", "item")
NO_ID = "no user or no item"  # why a row is dropped
_THREADS = 4  # each holds a chunk several times over
_SAMPLED = 500  # ids of a whole chunk


def on_threads(work: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    if len(tasks) == 1:
        return [work(tasks[0])]
    reuse_memory()  # fresh pages cost more than the work on them
    with ThreadPoolExecutor(min(_THREADS, pa.cpu_count())) as pool:
        return list(pool.map(work, tasks))


@dataclass(frozen=True)
class Executor:
    """Who runs the tasks, and where their tables wait."""

    folder: Path | None = None  # for this process's working files
    each: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]] = on_threads
    shared: files.Location | None = None

    def shelf(self) -> SpillStore:
        return spill.Shared(self.shared) if self.shared else spill.Local(self.folder)


@dataclass(frozen=True)
class _Chunk:
    rows: int
    codes: BlockRef  # each row's place among the distinct values of each role
    others: BlockRef  # its times and marks
    values: dict[str, BlockRef]
    sample: dict[str, pa.Array]
    times: times.Summary | None
    typed: bool  # whether its events have a `type`
    notes: reader.Notes


@dataclass(frozen=True)
class _Rule:
    """How a role's values become ids, and the first id of each range but the first."""

    role: str
    kind: pa.DataType
    traits: ids.Traits = frozenset()
    edges: pa.Array = None

    def typed(self, values: pa.Array) -> pa.Array:
        return (
            values.cast(self.kind)
            if self.kind != ids.UNTYPED or values.type == self.kind
            else ids.untyped(values)
        )

    def traits_in(self, values: BlockRef) -> ids.Traits:
        with ids.readable(self.role):
            return ids.traits_of(self.typed(values()["id"].combine_chunks()), self.role)

    def ids(self, values: pa.Array) -> pa.Array:
        with ids.readable(self.role):
            return ids.canonical(self.typed(values), self.traits)


def numbered(
    tasks: list[Any], executor: Executor, keep_duplicates: bool = False
) -> tuple[Prepared, reader.Notes]:
    """A task is a call that gives chunks of `user`, `item`, ways to read the time, and other marks."""
    chunks = list(itertools.chain(*executor.each(partial(_read, executor.shelf()), tasks)))
    if len({chunk.times is None for chunk in chunks}) > 1:
        raise UserError("Some of the log's files have a time column and some have none.")
    read = reader.Notes()
    for chunk in chunks:
        read.add(chunk.notes)
    if not (chunks := [chunk for chunk in chunks if chunk.rows]):
        raise UserError("The log has no events.")
    rows = sum(chunk.rows for chunk in chunks)
    summaries = [chunk.times for chunk in chunks if chunk.times]
    time = times.common(summaries) if summaries else None
    typed = any(chunk.typed for chunk in chunks)
    rules = [_rule(role, chunks, rows, executor) for role in ROLES]
    notes: dict[str, Any] = {"dates": time[0]} if time and time[0] != "time" else {}

    dealt: Any = executor.each(partial(_deal_ids, rules, executor.shelf()), chunks)
    blanks, dealt = zip(*dealt, strict=True)
    notes["blank"] = {role: sum(each[role] for each in blanks) for role in ROLES}
    merged = {
        role: executor.each(
            partial(_number, executor.shelf()), list(zip(*(d[role][1:] for d in dealt), strict=True))
        )
        for role in ROLES
    }
    first = {role: offsets_of(np.array([size for size, _ in merged[role]])) for role in ROLES}
    if not first["user"][-1]:
        role = max(ROLES, key=notes["blank"].get)
        raise UserError(
            "The log has no events: every row lacks a user or an item. "
            f"The {role} column is {read.columns[role][0]!r}, and --{role}-column names another."
        )
    users, items = (_joined([tickets[0] for _, tickets in merged[role]], executor) for role in ROLES)
    tasks = [
        (chunk, {role: [dealt[n][role][0], *(t[n + 1] for _, t in merged[role])] for role in ROLES})
        for n, chunk in enumerate(chunks)
    ]
    del chunks, dealt, merged  # a stage's files go with its last ticket
    sent = executor.each(partial(_deal_events, first, time, typed, executor.shelf()), tasks)
    tasks = list(
        zip(
            itertools.pairwise(first["user"]),
            zip(*(tickets for _, _, tickets in sent), strict=True),
            strict=True,
        )
    )
    if blank := sum(count for count, _, _ in sent):
        who = users["id"][next(user for count, user, _ in sent if count)]
        raise UserError(f"{blank:,} events have no time; the first is of user {who}. Fill or remove them.")
    del sent
    ordered = executor.each(partial(_order, keep_duplicates, executor.shelf()), tasks)
    del tasks
    notes["duplicates"] = sum(count for count, _ in ordered)
    events, counts = (
        _joined(tickets, executor) for tickets in zip(*(each for _, each in ordered), strict=True)
    )
    read.dropped += Counter({NO_ID: rows - len(events) - notes["duplicates"]})
    users = users.append_column("events", counts["events"])
    return Prepared(events, users, items, read.dropped.total(), notes), read


def _joined(tickets: Iterable[BlockRef], executor: Executor) -> pa.Table:
    return spill.joined((ticket() for ticket in tickets), executor.folder)


def _read(onto: SpillStore, task: Callable[[], Iterable[reader.Chunk]]) -> list[_Chunk]:
    return [_shelved(onto, chunk) for chunk in task()]


def _shelved(onto: SpillStore, chunk: reader.Chunk) -> _Chunk:
    table = chunk.table
    codes = {}
    values = {}
    sample = {}
    for role in ROLES:
        with ids.readable(role):
            codes[role], known = ids.distinct(table[role])
        picked = codes[role][:: max(1, sources.CHUNK // _SAMPLED)]
        values[role] = pa.table({"id": known})
        sample[role] = known.take(picked[picked >= 0])
    own, others, *tickets = onto.put([pa.table(codes), table.drop_columns(list(ROLES)), *values.values()])
    ways = {way: table[way] for way in times.WAYS if way in table.column_names}
    summary = times.Summary.of(ways) if ways else None
    typed = "type" in table.column_names
    return _Chunk(
        len(table), own, others, dict(zip(ROLES, tickets, strict=True)), sample, summary, typed, chunk.notes
    )


def _rule(role: str, chunks: list[_Chunk], rows: int, executor: Executor) -> _Rule:
    kinds = {chunk.sample[role].type for chunk in chunks} - {pa.null()}
    rule = _Rule(role, kinds.pop() if len(kinds) == 1 else ids.UNTYPED)
    if not pa.types.is_integer(rule.kind):
        rule = _Rule(
            role,
            rule.kind,
            ids.Traits().union(*executor.each(rule.traits_in, [c.values[role] for c in chunks])),
        )
    sample = pa.concat_arrays([rule.ids(chunk.sample[role]) for chunk in chunks]).drop_null().sort()
    count = min(-(-rows // sources.CHUNK), len(sample))
    return _Rule(
        role, rule.kind, rule.traits, sample.take(np.arange(1, count) * len(sample) // max(1, count)).unique()
    )


def _by_range(number: np.ndarray, count: int) -> tuple[np.ndarray, list[slice]]:
    """A stable order that brings each range together, and where each then lies."""
    edges = offsets_of(np.bincount(number, minlength=count)).tolist()
    order = np.argsort(number.astype(np.min_scalar_type(count)), kind="stable")
    return order, [slice(*edge) for edge in itertools.pairwise(edges)]


def _deal_ids(
    rules: list[_Rule], onto: SpillStore, chunk: _Chunk
) -> tuple[dict[str, int], dict[str, list[BlockRef]]]:
    """For each role: its blank rows; where each distinct value went, or −1; and the ids for each range."""
    known = {rule.role: rule.ids(chunk.values[rule.role]()["id"].combine_chunks()) for rule in rules}
    used = {role: np.append(known[role].is_valid().to_numpy(False), False) for role in ROLES}
    codes = dict(zip(ROLES, (column.to_numpy() for column in chunk.codes().columns), strict=True))
    blanks = dict.fromkeys(ROLES, 0)
    if any(known[role].null_count or codes[role].min() < 0 for role in ROLES):  # ids of dropped rows go too
        filled = {role: used[role][codes[role]] for role in ROLES}
        blanks, whole = {role: int((~filled[role]).sum()) for role in ROLES}, filled["user"] & filled["item"]
        used = {role: np.bincount(codes[role][whole], minlength=len(used[role])) > 0 for role in ROLES}
    dealt = {}
    for rule in rules:
        kept, places = np.flatnonzero(used[rule.role]), np.full(len(used[rule.role]), -1, np.int32)
        order, spans = _by_range(ids.at_most(rule.edges, known[rule.role].take(kept)), len(rule.edges) + 1)
        places[kept[order]], ordered = (
            np.arange(len(kept)),
            pa.table({"id": known[rule.role].take(kept[order])}),
        )
        dealt[rule.role] = onto.put([pa.table({"place": places}), *(ordered[span] for span in spans)])
    return blanks, dealt


def _number(onto: SpillStore, tickets: Sequence[BlockRef]) -> tuple[int, list[BlockRef]]:
    """How many ids a range has; those ids, and for each chunk the places of its own among them."""
    parts = [ticket() for ticket in tickets]
    places, known = ids.numbered(pa.concat_tables(parts)["id"])
    each = np.split(places, np.cumsum([len(part) for part in parts])[:-1])
    return len(known), onto.put([pa.table({"id": known}), *(pa.table({"place": some}) for some in each)])


def _deal_events(
    first: dict[str, np.ndarray],
    time: times.Reading | None,
    typed: bool,
    onto: SpillStore,
    task: tuple[_Chunk, dict[str, list[BlockRef]]],
) -> tuple[int, int, list[BlockRef]]:
    """How many events have no time, the user of the first, and the events for each range of users."""
    chunk, tickets = task
    codes, others, columns = chunk.codes(), chunk.others(), {}
    for role in ROLES:
        went, *places = (ticket()["place"].to_numpy() for ticket in tickets[role])
        numbers = np.concatenate(
            [*(some + start for some, start in zip(places, first[role], strict=False)), [-1]]
        )
        columns[role] = numbers.astype(np.int32)[went][codes[role].to_numpy()]
    if time is not None and chunk.times is not None:
        ways = list(chunk.times.types)
        read = times.cast(others[time[0]] if time[0] in ways else pa.nulls(chunk.rows), time[1])
        others = others.drop_columns(ways).add_column(0, "time", read)
    if typed and not chunk.typed:
        others = others.append_column("type", [np.zeros(chunk.rows, np.uint32)])
    table = pa.table(columns | dict(zip(others.column_names, others.columns, strict=True)))
    if min(column.min() for column in columns.values()) < 0:
        table = table.filter((columns["user"] >= 0) & (columns["item"] >= 0))
    user = table["user"].to_numpy()
    if time is not None and (blank := table["time"].null_count):
        return (
            blank,
            int(user[pc.index(pc.is_null(table["time"]), True).as_py()]),
            onto.put([table[:0]] * (len(first["user"]) - 1)),
        )
    if len(first["user"]) == 2:
        return 0, 0, onto.put([table])
    sizes = np.diff(first["user"])
    ranges = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    order, spans = _by_range(ranges[user], len(first["user"]) - 1)
    table = table.take(order)
    return 0, 0, onto.put(table[span] for span in spans)


def _order(
    keep_duplicates: bool, onto: SpillStore, task: tuple[tuple[int, int], Sequence[BlockRef]]
) -> tuple[int, list[BlockRef]]:
    """How many duplicates a range had; its events by user, part and time, and how many each user has."""
    (low, high), tickets = task
    table = pa.concat_tables([ticket() for ticket in tickets]).combine_chunks()
    user = table["user"].to_numpy() - np.int32(low)
    counts = np.bincount(user, minlength=high - low)
    table = by_user(table.select([*table.column_names[2:], "item"]), user)
    repeated = np.empty(0, np.int64) if keep_duplicates else duplicates.find(table, owners(counts))
    table = table.select([name for name in table.column_names if name != "type"])
    if len(repeated):
        counts -= np.bincount(owners(counts)[repeated], minlength=len(counts))
        kept = np.ones(len(table), bool)
        kept[repeated] = False
        table = table.filter(kept)
    return len(repeated), onto.put([table, pa.table({"events": counts})])


def by_user(table: pa.Table, user: np.ndarray) -> pa.Table:
    """Sort stably by user, part and time."""
    order = stable_order(user)
    grouped = table.take(order)
    if "time" not in table.column_names or not len(table):
        return grouped
    time, user = grouped["time"], user[order]
    backwards = np.flatnonzero(pc.less(time[1:], time[:-1]).to_numpy())
    if (user[backwards] != user[backwards + 1]).all():  # most logs are written as things happen
        return grouped
    keys = [(key, "ascending") for key in ("part", "time") if key in table.column_names]
    by_time = pc.sort_indices(grouped, keys).to_numpy()
    return grouped.take(by_time[stable_order(user[by_time])])
