"""Tell the user what was read, chosen and dropped."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import event_types, outliers
from distgrow.data.prepared import Prepared
from distgrow.messages import logger

_TRAILING_ZEROS = r"\.0+(?!\d)|(\.\d+?)0+(?!\d)"
_MEANING_OF_TIES = {
    "basket": "They are baskets, whose order does not count.",
    "order": "They happened in the file's order.",
    None: "They are baskets, unless --ties order or a paper's split keeps the file's order.",
}


def announce(data: Prepared, ties: str | None = None) -> None:
    """Log everything that a user should know of their log. `ties` is a run's setting, if that is given."""
    notes = data.notes
    logger.info("Read %s.", _in_words(data.counts_as_read()))
    _announce_columns(data)
    announce_dropped(data)
    if notes["duplicates"]:
        logger.warning(
            f"{notes['duplicates']:,} rows are duplicates of others, in user, item, time and type. "
            "They count once."
        )
    if notes["filtered"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in notes["filtered"].items())
        logger.info("Filtered out %s. Kept %s.", reasons, _in_words(data.counts()))
    if notes["vectors"] is not None:
        described, without_events = notes["vectors"]
        logger.info(f"Read vectors of {described:,} items, {without_events:,} of which have no event.")
    if notes["types"]:
        logger.info("Event types: %s.", event_types.listed(data))
    announce_table(data)
    _announce_ties(data, ties or notes["ties"])
    _announce_bots(data)
    _announce_late_clocks(data)


def announce_dropped(data: Prepared) -> None:
    """Warn of the rows that gave no event, and of an id column that is mostly empty."""
    notes = data.notes
    if data.dropped:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in notes["dropped"].items())
        problem = f" {notes['problem']}." if notes["problem"] else ""
        logger.warning("Dropped %d rows (%s).%s", data.dropped, reasons, problem)
    rows = data.counts_as_read()["events"] + data.dropped
    for role, blank in notes["blank"].items():
        if blank > rows / 2:
            name = notes["columns"][role][0]
            logger.warning(
                f"The {role} column {name!r} is empty in {blank / rows:.0%} of the rows. "
                f"--{role}-column names another."
            )


def announce_table(data: Prepared) -> None:
    """Say what was made of the item table, if there is one."""
    table = data.notes["table"]
    if table is None:
        return
    without_events = table["items"] - table["in_log"]
    logger.info(f"The item table has {table['items']:,} items, {without_events:,} of which have no event.")
    if table["columns"]:
        taken = ", ".join(f"{name!r} as {column['kind']}" for name, column in table["columns"].items())
        logger.info("Its columns: %s.", taken)
    if table["ignored"]:
        logger.info("Ignored: %s.", ", ".join(f"{name!r} ({why})" for name, why in table["ignored"].items()))
    if table["missing"]:
        say = logger.warning if table["missing"] > table["in_log"] else logger.info
        logged = table["missing"] + table["in_log"]
        say(f"{table['missing']:,} of the log's {logged:,} items have no row in it.")


def _announce_ties(data: Prepared, rule: str | None) -> None:
    if not data.tied_events:
        return
    share = data.tied_events / len(data.item)
    meaning = _MEANING_OF_TIES.get(rule, _MEANING_OF_TIES[None])
    logger.info(
        f"{data.tied_events:,} events ({share:.0%}) share their time with another of their user's. {meaning}"
    )


def _announce_columns(data: Prepared) -> None:
    notes = data.notes
    chosen = [f"{role} {' or '.join(map(repr, names))}" for role, names in notes["columns"].items()]
    if chosen:
        logger.info("Columns: %s.", ", ".join(chosen))
    if not data.has_times:
        logger.warning(
            "No time column was found, so events are taken in file order. --time-column names one."
        )
    elif chosen:
        extremes = pc.min_max(data.time)
        date_order = f", read {notes['dates']}" if notes["dates"] else ""
        logger.info(
            "Times run from %s to %s%s.", _shown(extremes["min"]), _shown(extremes["max"]), date_order
        )


def _announce_bots(data: Prepared) -> None:
    lengths = np.diff(data.offsets)
    capped = outliers.capped(lengths)
    bots = int(np.count_nonzero(capped < lengths))
    if not bots:
        return
    busiest = int(lengths.argmax())
    others = f", and {bots - 1} more are like it" if bots > 1 else ""
    logger.warning(
        f"User {data.user_ids[busiest]} has {lengths[busiest]:,} events, as a bot would{others}. "
        f"Only the latest {capped[busiest]:,} of such a user are learned and counted."
    )


def _announce_late_clocks(data: Prepared) -> None:
    strays = int(outliers.stray_events(data, late=True).sum())
    if strays:
        logger.warning(
            f"{strays:,} events lie long after all others, up to {_shown(pc.max(data.time))}, "
            "as from a wrong clock. They are not held out, and do not count as recent."
        )


def _in_words(counts: dict[str, int]) -> str:
    return f"{counts['events']:,} events of {counts['users']:,} users on {counts['items']:,} items"


def _shown(time: pa.Scalar) -> str:
    return re.sub(_TRAILING_ZEROS, r"\1", time.cast("string").as_py())
