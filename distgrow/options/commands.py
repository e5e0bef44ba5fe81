"""The options of each command, which are also the keywords of its Python function."""

from collections.abc import Mapping
from typing import Annotated, TypedDict

from distgrow.options.flags import Flag, Switch, count, duration
from distgrow.options.reading import (
    Column,
    EventColumnOptions,
    FileName,
    Ids,
    ItemFileOptions,
    ListOptions,
    Log,
    ReadOptions,
)

DEFAULT_K = 10
DEFAULT_QUEUE = 2048  # lists
DEFAULT_TRIALS = 16  # of a sweep that is given no budget
DEFAULT_REPORT = "report.html"

Workers = int | str | tuple[int, int] | None  # as a user gives them: 8, "4:8" or (4, 8)

# Options that several commands have.

Address = Annotated[str | None, Flag("a Ray cluster to use, such as `auto` or HOST:6379", "ADDRESS")]
Config = Annotated[FileName | None, Flag("a YAML file of settings", "FILE")]
Unfinished = Annotated[bool, Switch("take a run whose training has not ended")]
Rerank = Annotated[FileName | None, Flag("a reranker that orders each list", "RUN")]
WorkerCount = Annotated[Workers, Flag("how many workers, or MIN:MAX; default: what is fastest here", "N")]
ListLength = Annotated[int, Flag("the length of a list", "K", name="-k", parse=int, default=DEFAULT_K)]
KeepSeen = Annotated[
    bool | None,
    Switch(
        "rank items that the user has seen",
        default=None,
        opposite=Switch("leave them out", name="--drop-seen", value=False),
    ),
]


class RunOptions(TypedDict, total=False):
    """Of every command that opens a trained run."""

    unfinished: Unfinished


# Preparing and training.


class PrepareOptions(ReadOptions, total=False):
    """Of `prepare`."""

    address: Address


class PlanOptions(TypedDict, total=False):
    """Of `plan`."""

    items: Annotated[int | None, Flag("items in the catalog", "N", parse=count)]
    events: Annotated[int | None, Flag("events in the log", "N", parse=count)]
    users: Annotated[int | None, Flag("users in the log; default: one for 20 events", "N", parse=count)]
    workers: Annotated[int, Flag("how many workers", "N", parse=count, default=1)]
    config: Config


class TrainOptions(ReadOptions, RunOptions, total=False):
    """Of `train`."""

    from_run: Annotated[FileName | None, Flag("go on from this run's model and events", "RUN", name="--from")]
    config: Config
    workers: WorkerCount
    address: Address


class SweepOptions(TypedDict, total=False):
    """Of both kinds of sweep."""

    space: Annotated[
        FileName | Mapping[str, object] | None,
        Flag("the settings to vary, as YAML, or `paper`; default: around the defaults", "FILE"),
    ]
    trials: Annotated[
        int | None, Flag(f"the most trials; default: {DEFAULT_TRIALS}, or the whole grid", "N", parse=count)
    ]
    seconds: Annotated[
        float | None,
        Flag("the most time; the flag takes 90s, 30m or 2h", "TIME", name="--time", parse=duration),
    ]
    search: Annotated[str, Flag("optuna, random or grid", "SEARCH", default="optuna")]
    pruning: Annotated[
        bool, Switch("run every trial to its end", name="--no-pruning", default=True, value=False)
    ]
    config: Config
    workers: Annotated[Workers, Flag("how many workers each trial has; default: 1", "N")]
    address: Address


class TuneOptions(ReadOptions, SweepOptions, RunOptions, total=False):
    """Of `tune`."""


# Using a recommender.


class LaterLogOptions(EventColumnOptions, total=False):
    """How to read the log of `evaluate --test`, where it differs from the run's."""

    rating_column: Annotated[
        Column | None, Flag("the column of ratings: its name, or its position from 1", "NAME")
    ]


class _LaterTestOptions(TypedDict, total=False):
    """A test on later events."""

    test: Annotated[Log | None, Flag("score the delivered model on these later events", "LOG", many=True)]
    against: Annotated[FileName | None, Flag("compare it with this run on those events", "RUN2")]
    per_user: Annotated[FileName | None, Flag("write each user's figures, as .parquet or .csv", "FILE")]


class EvaluateOptions(_LaterTestOptions, LaterLogOptions, RunOptions, total=False):
    """Of `evaluate`."""

    workers: WorkerCount
    address: Address


class RequestOptions(EventColumnOptions, total=False):
    """Of `Recommender.recommend`, which takes the users and the length of a list by position."""

    history: Annotated[
        Log | None, Flag("for the users of this log, known or new", "LOG", many=True, exclusive=True)
    ]
    items: Annotated[Ids | None, Flag("recommend only among these items", "FILE")]
    exclude: Annotated[Ids | None, Flag("never recommend these items", "FILE")]
    keep_seen: KeepSeen


class _UsersOptions(TypedDict, total=False):
    """What `Recommender.recommend` takes by position."""

    users: Annotated[Ids | None, Flag("for these users", "FILE", exclusive=True)]
    k: ListLength


class RecommendOptions(_UsersOptions, RequestOptions, RunOptions, total=False):
    """Of `recommend`."""

    rerank: Rerank
    workers: Annotated[Workers, Flag("shard the model over this many workers; default: this process", "N")]
    address: Address


class SimilarOptions(ItemFileOptions, RunOptions, total=False):
    """Of `similar`."""

    items: Annotated[Ids | None, Flag("for these items", "FILE", exclusive=True)]
    k: ListLength


class ExportOptions(RunOptions, total=False):
    """Of `export`."""

    items: Annotated[FileName | None, Flag("where to write the items' vectors", "FILE")]
    users: Annotated[FileName | None, Flag("where to write the users' vectors", "FILE")]


class ServeOptions(RunOptions, total=False):
    """Of `serve`."""

    host: Annotated[str, Flag("the address to listen on", "HOST", default="127.0.0.1")]
    port: Annotated[int, Flag("the port to listen on; 0 takes a free one", "PORT", parse=int, default=8000)]
    queue: Annotated[int, Flag("lists that may wait before a 503", "N", parse=count, default=DEFAULT_QUEUE)]
    rerank: Rerank


# The reranker.


class UseRerankerOptions(ListOptions, RunOptions, total=False):
    """Of `rerank evaluate` and `rerank apply`."""


class RerankerDataOptions(ListOptions, RunOptions, total=False):
    """What a reranker learns from, besides its lists."""

    from_run: Annotated[
        FileName | None, Flag("a recommender, for its item vectors and scores", "RUN", name="--from")
    ]


class TrainRerankerOptions(RerankerDataOptions, total=False):
    """Of `rerank train`."""

    config: Config
    workers: WorkerCount
    address: Address


class TuneRerankerOptions(RerankerDataOptions, SweepOptions, total=False):
    """Of `rerank tune`."""

    test: Annotated[Log | None, Flag("lists to evaluate the winner on", "LISTS")]
