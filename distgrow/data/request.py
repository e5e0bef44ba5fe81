"""A log, and how its user wants it read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import reader, times
from distgrow.data.columns import Wanted
from distgrow.errors import UserError

Column = str | int | None  # a name, or a position from 1
# Why a row is to be filtered out, in its column `reason`; 0 keeps it.
LOW_RATING, OTHER_TYPE = 1, 2


@dataclass(frozen=True)
class Request:
    log: reader.Log
    valid: reader.Log = None  # its events follow each user's others, and those of `test` follow them
    test: reader.Log = None
    user_column: Column = None
    item_column: Column = None
    time_column: Column = None
    time_format: str | None = None
    rating_column: Column = None
    min_rating: float | None = None
    event_column: Column = None
    event_types: str | Sequence[str] | None = None
    drop_repeats: bool = False
    min_user_events: int = 1
    min_item_events: int = 1
    item_vectors: reader.Log = None

    def __post_init__(self) -> None:
        if (self.valid is None) != (self.test is None):
            raise UserError("Give --valid and --test together.")
        if self.rating_column is not None and self.min_rating is None:
            raise UserError("--rating-column goes with --min-rating.")
        if self.event_column is not None and not self.types:
            raise UserError("--event-column goes with --event-types.")

    @property
    def types(self) -> list[str]:
        given = self.event_types.split(",") if isinstance(self.event_types, str) else self.event_types
        return [str(name).strip().lower() for name in given or ()]

    @property
    def wanted(self) -> Wanted:
        given = {"user": self.user_column, "item": self.item_column, "time": self.time_column}
        given |= {"rating": self.rating_column} if self.min_rating is not None else {}
        given |= {"event": self.event_column} if self.types else {}
        return {role: None if column is None else str(column) for role, column in given.items()}

    @property
    def logs(self) -> dict[int | None, reader.Log]:
        """By their part of a given split."""
        return {None: self.log} if self.valid is None else dict(enumerate([self.log, self.valid, self.test]))

    def tables(self, source: reader.Source, part: int | None) -> Iterator[pa.Table]:
        """Chunks with raw ids, each way to read the time, `part` and `reason`. Their metadata is noted."""
        for table in reader.chunks(source, self.wanted):
            columns, notes = {role: table[role] for role in ("user", "item")}, dict(table.schema.metadata)
            if "time" in table.column_names:
                columns |= times.readings(table["time"], self.time_format)
            if part is not None:
                columns["part"] = np.full(len(table), part, np.int8)
            if self.min_rating is not None or self.types:
                reason = columns["reason"] = np.zeros(len(table), np.int8)
                if self.min_rating is not None:
                    reason[~(numbers(table["rating"], "rating") >= self.min_rating)] = LOW_RATING
                if self.types:
                    kinds = pc.utf8_lower(pc.utf8_trim_whitespace(table["event"].cast(pa.large_string())))
                    reason[~pc.is_in(kinds, pa.array(self.types)).to_numpy()] = OTHER_TYPE
                    met = kinds.unique().drop_null().to_pylist()
                    notes |= {f"type {name}": "" for name in {*met[:20], *(set(met) & set(self.types))}}
            yield pa.table(columns, metadata=notes)


def numbers(column: pa.ChunkedArray, what: str) -> np.ndarray:
    """Numbers, truth values or their text, with NaN for the blanks."""
    try:
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.large_string())))
            for word, number in ("true", "1"), ("false", "0"), ("|na|n/a|null|none", "nan"):
                column = pc.replace_substring_regex(column, f"^({word})$", number)
        return column.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise UserError(f"The {what} column must hold numbers: {error}.") from error
