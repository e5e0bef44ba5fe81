"""A request for recommendations, in the user's own ids, and how one is read from files and tables."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distgrow.data import account, clocks, describing, ids, preparing, sources
from distgrow.data.prepared import Prepared
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.options.commands import RequestOptions
from distgrow.options.keywords import select
from distgrow.options.reading import EventColumnOptions, Ids, Log
from distgrow.retrieval.run import Run


@dataclass(frozen=True)
class GivenHistories:
    """Histories that come with a request. User u's is `item_ids[item[offsets[u] : offsets[u + 1]]]`."""

    user_ids: pa.Array  # [users]; null for someone anonymous
    item_ids: pa.Array
    item: np.ndarray  # [events] positions in `item_ids`, each user's from the oldest on
    offsets: np.ndarray  # [users + 1]
    seconds: np.ndarray | None = None  # [events]; plain numbers are taken as they are
    type: np.ndarray | None = None  # [events]


@dataclass(frozen=True)
class Request:
    """Whom to recommend for, and among which items. With neither users nor histories, it is for everyone."""

    k: int
    users: pa.Array | None = None
    histories: GivenHistories | None = None
    items: pa.Array | None = None  # the only candidates
    exclude: pa.Array | None = None
    keep_seen: bool | None = None  # None follows the run
    lenient: bool = False  # unknown ids cause neither a warning nor an error

    @property
    def is_for_everyone(self) -> bool:
        return self.users is None and self.histories is None


def read_request(run: Run, users: Ids | None, k: int, options: RequestOptions) -> Request:
    """The request that a call's arguments make, with all the files that they name read."""
    history = options["history"]
    if users is not None and history is not None:
        raise UserError("Give users or a history, not both.")
    check_length(k)
    reading = reading_like(run, history, select(EventColumnOptions, options))
    items = options["items"]
    exclude = options["exclude"]
    return Request(
        k,
        users=None if users is None else read_ids(users, "user", reading),
        histories=None if history is None else _read_histories(run, reading),
        items=None if items is None else read_ids(items, "item", reading),
        exclude=None if exclude is None else read_ids(exclude, "item", reading),
        keep_seen=options["keep_seen"],
    )


def check_length(k: int) -> None:
    if k < 1:
        raise UserError(f"k must be at least 1, not {k}.")


def reading_like(run: Run, log: Log | None, columns: EventColumnOptions) -> ReadRequest:
    """How to read a request's files: by the columns of the run's own log, where they have those."""
    precedent = replace(preparing.precedent_of(run.data), passed_over=())
    return ReadRequest(log, precedent=precedent, **columns)


def read_ids(given: Ids, role: str, reading: ReadRequest) -> pa.Array:
    """The distinct user or item ids of a file, a table or a list, in their order."""
    if sources.is_named(given) or hasattr(given, "columns"):
        return reading.listed_ids(given, role)
    try:
        column = pa.chunked_array([given])
    except (pa.ArrowException, TypeError, OverflowError):  # a single id, or numbers mixed with text
        column = pa.chunked_array([[str(value) for value in np.atleast_1d(np.asarray(given))]])
    return ids.listed(column, role)


def _read_histories(run: Run, reading: ReadRequest) -> GivenHistories:
    log = preparing.prepare(reading)
    account.announce_dropped(log)
    if not _has_comparable_times(log, run.data):
        return GivenHistories(log.user_ids, log.item_ids, log.item, log.offsets, type=log.type)
    log = describing.described(log, run.settings.data)
    seconds = log.ticks.astype(np.float64) * (log.schema.seconds_per_tick or 1.0)
    return GivenHistories(log.user_ids, log.item_ids, log.item, log.offsets, seconds, log.type)


def _has_comparable_times(log: Prepared, learned: Prepared) -> bool:
    """Whether both have dates, or both have other numbers. If not, the log's times only give its order."""
    if not (log.has_times and learned.has_times):
        return False
    return (clocks.ticks_per_second(log.time) is None) == (clocks.ticks_per_second(learned.time) is None)
