"""The logs of the benchmark, and where each is cut."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

CUTS = ("test", "validation")
# The order of a user's events, which would tell a model how a basket was filled.
_ORDER_COLUMNS = ["position", "session_id", "step"]


@dataclass(frozen=True)
class Task:
    """A log, the time up to which a model learns it, and the span after it that is asked about."""

    events: str  # a path in the data folder
    cut: str
    span: str
    trend_window: str  # what the trending rule counts, back from the cut
    time_unit: str | None = "s"  # None where the file stores timestamps
    validation_span: str | None = None  # where the log is too short to go a whole span back
    repeats: bool = False  # users come back to their items, so the rules may list them
    first_events_only: bool = False  # of each user with each item
    ties_in_order: bool = False  # events with equal times are a sequence, not a basket
    target_type: str | None = None
    item_table: str | None = None
    category_columns: tuple[str, ...] = ()  # of the item table, as the peers read it
    text_columns: tuple[str, ...] = ()
    table_leaks: bool = False  # it lists only items that will have five events

    def period(self, cut: str) -> tuple[pd.Timestamp, pd.Timestamp]:
        """The times after which and up to which visits are asked about. Validation ends at the test cut."""
        test_cut = pd.Timestamp(self.cut)
        if cut == "test":
            return test_cut, test_cut + pd.Timedelta(self.span)
        return test_cut - pd.Timedelta(self.validation_span or self.span), test_cut

    def read_log(self, data: Path) -> pd.DataFrame:
        log = pd.read_parquet(data / self.events)
        log = log[log.columns.difference(_ORDER_COLUMNS, sort=False)]
        if self.first_events_only:
            log = log[~log.duplicated(["user_id", "item_id"])]
        return log.assign(timestamp=pd.to_datetime(log["timestamp"], unit=self.time_unit))


TASKS = {
    "grocery": Task(
        events="timed/dunnhumby/events.parquet",
        cut="2017-12-04",
        span="14D",
        trend_window="14D",
        repeats=True,
        item_table="timed/dunnhumby/items.parquet",
        category_columns=("manufacturer_id", "department", "brand", "product_category", "product_type"),
    ),
    "hotels": Task(
        events="timed/trivago/events.parquet",
        cut="2018-11-08",
        span="1D",
        trend_window="6h",
        validation_span="12h",  # the log begins one day before the test cut
        repeats=True,
        target_type="clickout item",
    ),
    "beauty": Task(
        events="timed/amazon-beauty/events.parquet",
        cut="2014-05-24",
        span="60D",
        trend_window="30D",
        item_table="timed/amazon-beauty/items.parquet",
        category_columns=("attribute_ids",),
        text_columns=("title",),
        table_leaks=True,
    ),
    "toys": Task(
        events="timed/amazon-toys/events.parquet",
        cut="2014-04-24",
        span="90D",
        trend_window="30D",
        item_table="timed/amazon-toys/items.parquet",
        category_columns=("attribute_ids",),
        text_columns=("generated_tags",),
        table_leaks=True,
    ),
    "news": Task(
        events="timed/globo/events.parquet",
        cut="2017-10-11 15:00",
        span="1D",
        trend_window="1h",
        time_unit="ms",
    ),
    "brunch": Task(
        events="large/brunch.parquet",
        cut="2019-02-21 23:00",
        span="7D",
        trend_window="1D",
        time_unit=None,
        first_events_only=True,
        ties_in_order=True,
    ),
}
