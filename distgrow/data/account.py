"""Tell the user what was read, chosen and dropped."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import outliers
from distgrow.data.encoding import NO_ID
from distgrow.data.prepared import Prepared
from distgrow.messages import logger


def announce(data: Prepared) -> None:
    summary = data.summary()
    notes = data.notes
    logger.info("Read {events:,} events of {users:,} users on {items:,} items.".format(**summary))
    chosen = [f"{role} {' or '.join(map(repr, names))}" for role, names in notes.get("columns", {}).items()]
    if chosen:
        logger.info("Columns: %s.", ", ".join(chosen))
    if summary["order"] == "file":
        logger.warning(
            "No time column was found, so events are taken in file order. --time-column names one."
        )
    elif chosen:
        first, last = map(_shown, pc.min_max(data.time).values())
        way = f", read {notes['dates']}" if "dates" in notes else ""
        logger.info("Times run from %s to %s%s.", first, last, way)
    announce_dropped(data)
    if notes.get("duplicates"):
        logger.warning(
            f"{notes['duplicates']:,} rows are duplicates of others, in user, item, time and type. "
            "They count once."
        )
    if "filtered" in notes:
        why = ", ".join(f"{count:,} {reason}" for reason, count in notes["filtered"].items())
        kept = "Kept {events:,} events of {users:,} users on {items:,} items.".format(**data.counts())
        logger.info("Filtered out %s. %s", why, kept)
    if "vectors" in notes:
        logger.info("Read vectors of {:,} items, {:,} of which have no event.".format(*notes["vectors"]))
    _announce_outliers(data)


def announce_dropped(data: Prepared) -> None:
    notes = data.notes
    if data.dropped:
        reasons = notes.get("dropped", {NO_ID: data.dropped})
        why = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.items())
        problem = f" {notes['problem']}." if notes.get("problem") else ""
        logger.warning("Dropped %d rows (%s).%s", data.dropped, why, problem)
    rows = data.summary()["events"] + data.dropped
    for role, blank in notes.get("blank", {}).items():
        if blank > rows / 2:
            name = notes["columns"][role][0]
            logger.warning(
                f"The {role} column {name!r} is empty in {blank / rows:.0%} of the rows. "
                f"--{role}-column names another."
            )


def _announce_outliers(data: Prepared) -> None:
    lengths = np.diff(data.offsets)
    capped = outliers.capped(lengths)
    if len(heavy := np.flatnonzero(capped < lengths)):
        top = int(lengths.argmax())
        others = f", and {len(heavy) - 1} more are like it" if len(heavy) > 1 else ""
        logger.warning(
            f"User {data.user_ids[top]} has {lengths[top]:,} events, as a bot would{others}. "
            f"Only the latest {capped[top]:,} of such a user are learned and counted."
        )
    if strays := int(outliers.stray_events(data, late=True).sum()):
        logger.warning(
            f"{strays:,} events lie long after all others, up to {_shown(pc.max(data.time))}, "
            "as from a wrong clock. They are not held out, and do not count as recent."
        )


def _shown(time: pa.Scalar) -> str:
    return re.sub(r"\.0+(?!\d)|(\.\d+?)0+(?!\d)", r"\1", time.cast("string").as_py())
