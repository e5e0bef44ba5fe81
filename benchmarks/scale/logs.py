"""Generated logs of any size, as folders of Parquet files, in which every item of the catalog occurs."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.catalogs import SEED
from distgrow.data import noise
from distgrow.data.synthetic import AISLE, shop_log

FILE_EVENTS = 4_000_000
USER_EVENTS = 20  # on average
_FIRST_DAY = 1_700_000_000  # seconds since the epoch
_DAY = 86_400


def _every_item_once(items: int) -> Iterator[pa.Table]:
    """One extra user, with a negative id, visits all items of each aisle."""
    for first in range(0, items, FILE_EVENTS):
        item = np.arange(first, min(items, first + FILE_EVENTS))
        time = _FIRST_DAY + (noise.uniform(item, SEED) * _DAY).astype(np.int64)
        yield pa.table({"user_id": -1 - item // AISLE, "item_id": item, "timestamp": time})


def _shopping(items: int, events: int) -> Iterator[pa.Table]:
    all_users = np.uint64(events // USER_EVENTS)
    for number, first in enumerate(range(0, events, FILE_EVENTS)):
        users = min(FILE_EVENTS, events - first) // USER_EVENTS
        part = shop_log(users, items, seed=SEED + number)
        # Users come back in other files, as they do in a log that is written day by day.
        user = noise.mix(part["user_id"].to_numpy(), number) % all_users
        yield part.set_column(0, "user_id", [user.astype(np.int64)])


def large_log(items: int, events: int, work: Path) -> Path:
    """The folder of a log of about this many events, which is written unless it exists."""
    folder = work / f"log-{items}-{events}"
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        parts = itertools.chain(_every_item_once(items), _shopping(items, events - items))
        for number, part in enumerate(parts):
            pq.write_table(part, folder / f"{number:04d}.parquet", use_dictionary=False)
        (folder / "_SUCCESS").touch()
    return folder
