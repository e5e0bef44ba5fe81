"""Generated logs of any size, as folders of Parquet files, in which every item of the catalog occurs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.catalogs import SEED
from distgrow.data import noise
from distgrow.data.synthetic import AISLE, shop_log

PART = 4_000_000  # events of a file


def _parts(items: int, events: int) -> Iterator[pa.Table]:
    for first in range(0, items, PART):  # one shopper walks each aisle
        item = np.arange(first, min(items, first + PART))
        time = 1_700_000_000 + (noise.uniform(item, SEED) * 86_400).astype(np.int64)
        yield pa.table({"user_id": -1 - item // AISLE, "item_id": item, "timestamp": time})
    for number, first in enumerate(range(items, events, PART)):
        part = shop_log(min(PART, events - first) // 20, items, seed=SEED + number)
        # Users come back in other files, as they do in a log that is written day by day.
        user = noise.mix(part["user_id"].to_numpy(), number) % np.uint64((events - items) // 20)
        yield part.set_column(0, "user_id", [user.astype(np.int64)])


def large_log(items: int, events: int, work: Path) -> Path:
    folder = work / f"log-{items}-{events}"
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number, part in enumerate(_parts(items, events)):
            pq.write_table(part, folder / f"{number:04d}.parquet", use_dictionary=False)
        (folder / "_SUCCESS").touch()
    return folder
