"""Turn a public log into a leave-one-out task that every contestant reads from the same files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distgrow.data.arrays import offsets_of, owners, ranges

SOURCES = {
    "beauty": "sequences/beauty.parquet",
    "toys": "sequences/toys.parquet",
    "sports": "sequences/sports.parquet",
    "ml-1m": "sequences/ml-1m.parquet",
    "brunch": "large/brunch.parquet",
}
COLUMNS = ["user_id", "item_id", "timestamp"]
EVALUATED_USERS = 5_000
MIN_EVENTS = 3
SEED = 0
WEEK_BEFORE_THE_END = "2019-02-21 23:00"  # of Brunch


def make_task(name: str, data: Path, work: Path) -> Path:
    """Write `work/name/{events,train,valid,test}.parquet` unless they exist, and return that folder.

    `events` is the whole log, by user and then in stable time order. `train` lacks each user's last two
    events. `valid` and `test` hold those two, for the same seeded sample of users.
    """
    folder = work / name
    if (folder / "test.parquet").exists():
        return folder
    log = pq.read_table(data / SOURCES[name], columns=COLUMNS).replace_schema_metadata()
    log = log.sort_by([("user_id", "ascending"), ("timestamp", "ascending")])  # Arrow's sort is stable.
    if name == "brunch":
        log = _first_reads(log)
    users = _codes(log["user_id"])
    log = log.filter(np.bincount(users)[users] >= MIN_EVENTS)

    users = _codes(log["user_id"])
    ends = np.cumsum(np.bincount(users))
    size = min(EVALUATED_USERS, len(ends))
    sampled_ends = np.sort(np.random.default_rng(SEED).choice(ends, size, replace=False))
    parts = {
        "events": log,
        "train": log.filter(np.arange(len(log)) < ends[users] - 2),
        "valid": log.take(sampled_ends - 2),
        "test": log.take(sampled_ends - 1),
    }
    _write(folder, parts)
    return folder


def make_week_task(data: Path, work: Path) -> Path:
    """Brunch with its last week held out, for peers. `test` has a seeded sample of that week's events.

    `histories` holds all that came before each of them, under the event's own number as its user.
    """
    folder, log = work / "brunch-week", pq.read_table(make_task("brunch", data, work) / "events.parquet")
    users, rng = _codes(log["user_id"]), np.random.default_rng(SEED)
    later = log["timestamp"].to_numpy() > np.datetime64(WEEK_BEFORE_THE_END)
    starts, before = offsets_of(np.bincount(users))[:-1], np.bincount(users, ~later).astype(np.int64)
    valid = np.sort(rng.choice((starts + before - 1)[before >= 2], EVALUATED_USERS, replace=False))
    test = np.sort(rng.choice(np.flatnonzero(later), EVALUATED_USERS, replace=False))
    first, later[valid] = starts[users[test]], True
    parts = {"train": log.filter(~later), "valid": log.take(valid)}
    for part, rows, numbers in (
        ("histories", ranges(first, test - first), owners(test - first)),
        ("test", test, np.arange(len(test))),
    ):
        parts[part] = pa.table({"user_id": numbers, "item_id": log["item_id"].take(rows)})
    _write(folder, parts)
    return folder


def _write(folder: Path, parts: dict[str, pa.Table]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The test file marks a finished task, so it comes last, and no file appears half written.
    for part, table in parts.items():
        pq.write_table(table, folder / "partial")
        (folder / "partial").replace(folder / f"{part}.parquet")


def _codes(column: pa.ChunkedArray) -> np.ndarray:
    """Number the values in order of first appearance."""
    return column.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)


def _first_reads(log: pa.Table) -> pa.Table:
    items = _codes(log["item_id"])
    _, first = np.unique(_codes(log["user_id"]) * (items.max() + 1) + items, return_index=True)
    return log.take(np.sort(first))
