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
    """Write `work/name/{events,sequences,train,valid,test}.parquet` unless they exist. Returns that folder.

    `events` is the whole log, by user and then in stable time order. `sequences` is the same with positions
    for times, since the peers see only the order. `train` is that without each user's last two events.
    `valid` and `test` hold those two, for the same seeded sample of users.
    """
    folder = work / name
    if all((folder / f"{part}.parquet").exists() for part in ("sequences", "test")):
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
    positions = np.arange(len(log)) - np.append(0, ends)[users]
    sequences = log.drop_columns("timestamp").append_column("timestamp", pa.array(positions))
    parts = {
        "events": log,
        "sequences": sequences,
        "train": sequences.filter(np.arange(len(log)) < ends[users] - 2),
        "valid": sequences.take(sampled_ends - 2),
        "test": sequences.take(sampled_ends - 1),
    }
    _write(folder, parts)
    return folder


def make_week_task(data: Path, work: Path) -> Path:
    """Brunch with its last week held out, for peers. `test` has a seeded sample of that week's events.

    `histories` holds all that came before each of them, under the event's own number as its user.
    """
    folder = work / "brunch-week"
    log = pq.read_table(make_task("brunch", data, work) / "events.parquet")
    users = _codes(log["user_id"])
    starts = offsets_of(np.bincount(users))[:-1]
    in_last_week = log["timestamp"].to_numpy() > np.datetime64(WEEK_BEFORE_THE_END)
    earlier_events = np.bincount(users, ~in_last_week).astype(np.int64)  # of each user

    rng = np.random.default_rng(SEED)
    last_earlier = (starts + earlier_events - 1)[earlier_events >= 2]
    valid = np.sort(rng.choice(last_earlier, EVALUATED_USERS, replace=False))
    test = np.sort(rng.choice(np.flatnonzero(in_last_week), EVALUATED_USERS, replace=False))
    in_training = ~in_last_week
    in_training[valid] = False

    history_starts = starts[users[test]]
    history_lengths = test - history_starts
    history_items = log["item_id"].take(ranges(history_starts, history_lengths))
    parts = {
        "train": log.filter(in_training),
        "valid": log.take(valid),
        "histories": pa.table({"user_id": owners(history_lengths), "item_id": history_items}),
        "test": pa.table({"user_id": np.arange(len(test)), "item_id": log["item_id"].take(test)}),
    }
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
    """Each user's first event of each item."""
    items = _codes(log["item_id"])
    pairs = _codes(log["user_id"]) * (items.max() + 1) + items
    _, first = np.unique(pairs, return_index=True)
    return log.take(np.sort(first))
