"""The options for reading logs and logged lists."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Protocol, TypedDict

from distgrow.options.flags import Flag, Switch, count


class Table(Protocol):
    """An Arrow table, or a pandas or Polars frame."""

    @property
    def columns(self) -> object: ...


FileName = str | os.PathLike[str]  # a path or a URI
Log = FileName | Table | Sequence[FileName | Table]
Ids = FileName | Table | Iterable[int | str]
Column = str | int  # a name, or a position from 1


def _column(content: str, section: str | None = None) -> Flag:
    return Flag(f"the column of {content}: its name, or its position from 1", "NAME", section=section)


ItemColumn = Annotated[Column | None, _column("items")]
Separator = Annotated[str | None, Flag("what separates a text file's columns, if it is not found", "TEXT")]


class ItemFileOptions(TypedDict, total=False):
    """How to read a file of item ids."""

    item_column: ItemColumn
    separator: Separator


class ColumnOptions(TypedDict, total=False):
    """How to find a log's columns. One with a usual name needs no option."""

    user_column: Annotated[Column | None, _column("users")]
    item_column: ItemColumn
    time_column: Annotated[Column | None, _column("times")]
    time_format: Annotated[str | None, Flag("day-first, month-first or a strptime pattern", "FORM")]
    separator: Separator


class EventColumnOptions(ColumnOptions, total=False):
    """How to find the columns of a log whose events may have types."""

    event_column: Annotated[Column | None, _column("event types")]


class FilterOptions(TypedDict, total=False):
    """Which events to keep."""

    min_rating: Annotated[
        float | None, Flag("keep events rated at least this", "X", parse=float, section="filters")
    ]
    event_types: Annotated[
        str | Sequence[str] | None, Flag("keep events of these types", "A,B", section="filters")
    ]
    rating_column: Annotated[Column | None, _column("ratings", section="filters")]
    drop_repeats: Annotated[
        bool | None, Switch("keep only a user's first event of each item", default=None, section="filters")
    ]
    min_user_events: Annotated[
        int | None, Flag("keep users with at least this many events", "N", parse=count, section="filters")
    ]
    min_item_events: Annotated[
        int | None, Flag("keep items with at least this many events", "N", parse=count, section="filters")
    ]


class ReadOptions(EventColumnOptions, FilterOptions, total=False):
    """How to read a log for training."""

    valid: Annotated[Log | None, Flag("your own validation events", "FILE")]
    test: Annotated[Log | None, Flag("your own test events", "FILE")]
    ties: Annotated[
        str | None, Flag("a user's events with equal times are a `basket`, or in the file's `order`", "RULE")
    ]
    target_types: Annotated[
        str | Sequence[str] | None, Flag("predict events of these types; all are context", "A,B")
    ]
    item_table: Annotated[Log | None, Flag("items' attributes: categories, lists, numbers, titles", "FILE")]
    item_vectors: Annotated[Log | None, Flag("vectors that describe items, such as text embeddings", "FILE")]
    vector_column: Annotated[Column | None, _column("those vectors")]


class ListOptions(ColumnOptions, total=False):
    """How to read logged lists. The time format and the separator hold for the history too."""

    list_column: Annotated[Column | None, _column("list ids")]
    position_column: Annotated[Column | None, _column("positions in the starting order")]
    feedback_column: Annotated[Column | None, _column("feedback, such as clicks")]
    query_column: Annotated[Column | None, _column("query ids")]
    score_column: Annotated[Column | None, _column("the previous stage's scores")]
    history: Annotated[Log | None, Flag("the users' earlier events", "LOG", many=True)]
