"""Run the tasks of preparing a log, on this process's threads or on a cluster."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa

from distgrow.data import spill
from distgrow.data.spill import BlockRef, LocalSpillStore, SharedSpillStore, SpillStore
from distgrow.host_memory import reuse_memory
from distgrow.storage.files import Location

Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_THREADS = 4  # each holds a chunk several times over


class ParallelMap(Protocol):
    """A function that calls `work` on every task, and returns the results in the tasks' order."""

    def __call__(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]: ...


def map_on_threads(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    if len(tasks) == 1:
        return [work(tasks[0])]
    reuse_memory()  # fresh pages cost more than the work on them
    with ThreadPoolExecutor(min(_MAX_THREADS, pa.cpu_count())) as pool:
        return list(pool.map(work, tasks))


@dataclass(frozen=True)
class Executor:
    """A way to run tasks in parallel, and a place for the tables that they pass to later tasks."""

    folder: Path | None = None  # for this process's working files; None means the temporary folder
    map: ParallelMap = map_on_threads
    shared: Location | None = None  # for the tables, if tasks run on other nodes

    def run_stage(self, work: Callable[[SpillStore, Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Call `work(store, task)` on every task. Each stage has its own store, which is freed as a whole."""
        return self.map(partial(work, self._new_store()), tasks)

    def concatenate(self, blocks: Iterable[BlockRef]) -> pa.Table:
        """The blocks as one table in this process, which is mapped from disk if it is large."""
        return spill.concatenate((block.fetch() for block in blocks), self.folder)

    def _new_store(self) -> SpillStore:
        if self.shared is None:
            return LocalSpillStore(self.folder)
        return SharedSpillStore(self.shared)
