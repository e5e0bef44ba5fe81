"""Read new events as a run read its old ones, check that the two logs fit, and join them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import clocks, filters, ids, preparing, vectors
from distgrow.data.account import announce
from distgrow.data.encoding import Executor
from distgrow.data.joining import joined
from distgrow.data.prepared import Prepared
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.messages import logger

# Format 3 notes why events were filtered out, but not the options that did it.
_OPTIONS_OF = {
    filters.OF_OTHER_TYPES: ("event_types",),
    filters.RATED_TOO_LOW: ("min_rating",),
    filters.RARE: ("min_user_events", "min_item_events"),
}
_HOW_READ = ("columns", "names", "separator", "time_format", "dates")


def updated(
    old: Prepared, request: ReadRequest, executor: Executor, keep_duplicates: bool = False
) -> Prepared:
    """The old events and those of the request, whose column `new` marks the ones that `old` does not have."""
    request = _inheriting(request, old)
    asked = request.filters
    by_row = replace(asked, drop_repeats=False, min_user_events=1, min_item_events=1)
    new = preparing.filtered(preparing.read(request, executor, keep_duplicates), by_row, executor)
    announce(new)
    _check_times(old, new)
    _check_ids(old, new)
    given = vectors.described(old) + vectors.described(new)
    how = {name: data.notes[name] for data in (old, new) for name in _HOW_READ if data.notes.get(name)}
    for waiting in (new.rare, old.rare):
        if waiting is not None:
            new = joined(waiting, new, executor)
    whole = joined(old, new, executor)
    # A user's repeats and an item's count are those of both logs.
    whole = preparing.filtered(replace(whole, notes=how | {"duplicates": 0}), asked, executor)
    if why := ", ".join(f"{n:,} {reason}" for reason, n in whole.notes.pop("filtered", {}).items()):
        logger.info("Of the new events, counted with the run's, filtered out %s.", why)
    whole.notes.pop("read", None)
    if not whole.events["new"].to_numpy().any():
        raise UserError("The log has no event that the run does not have already, or that its filters keep.")
    whole = vectors.with_items(whole, [old.item_ids], given, executor.folder)
    return preparing.described(whole, request, executor)


def _inheriting(request: ReadRequest, old: Prepared) -> ReadRequest:
    inherited = preparing.filters_of(old)
    reasons = old.notes.get("filtered", {})
    inherited = replace(inherited, drop_repeats=inherited.drop_repeats or filters.REPEATS in reasons)
    for reason in reasons.keys() & _OPTIONS_OF:
        options = _OPTIONS_OF[reason]
        known = any(
            name in old.notes.get("filters", {}) or getattr(request, name) is not None for name in options
        )
        if reasons[reason] and not known:
            flags = " or ".join(f"--{name.replace('_', '-')}" for name in options)
            raise UserError(
                f"The run's log was filtered with {flags}, and a run of format 3 does not record the value. "
                "Give it once more; later runs inherit it."
            )
    return replace(request, precedent=preparing.precedent_of(old), inherited=inherited)


def _check_times(old: Prepared, new: Prepared) -> None:
    timed = "time" in old.events.column_names
    if timed != ("time" in new.events.column_names):
        raise UserError("Of the run's log and the new one, only one has a time column.")
    if not timed:
        return
    if clocks.is_number(old.time.type) != clocks.is_number(new.time.type):
        raise UserError(
            f"The times have different units: the run's look like {old.time[0]}, and the new log's like "
            f"{new.time[0]}. Write both as dates, or both as numbers."
        )
    clocks.check_same_unit({"the run": old.time, "the new log": new.time})
    zones = [getattr(data.time.type, "tz", None) for data in (old, new)]
    if any(zones) and not all(zones):
        logger.warning(
            "Only one of the two logs has a time zone, so both are taken to be in %s.", zones[0] or zones[1]
        )


def _check_ids(old: Prepared, new: Prepared) -> None:
    """Ids that are spelled anew would double every user or item."""
    for role, before, now in (("user", old.user_ids, new.user_ids), ("item", old.item_ids, new.item_ids)):
        if before.type != ids.TEXT and now.type != ids.TEXT:
            continue
        found = ids.IdIndex(before).find(now)
        shared = int(np.count_nonzero(found >= 0))
        unmatched = np.ones(len(before), bool)
        unmatched[found[found >= 0]] = False
        one_is_padded = _is_padded(before) != _is_padded(now)
        _refuse_respelled(before.filter(unmatched), now.filter(found < 0), one_is_padded, shared, role)
        if not shared and _are_numbers(before) != _are_numbers(now):
            raise UserError(
                f"The run's {role} ids look like {str(before[0])!r}, the new log's like {str(now[0])!r}, "
                f"and none is in both. Is --{role}-column right?"
            )
    if (ids.IdIndex(old.item_ids).find(new.item_ids) < 0).all():
        logger.warning("None of the new log's items is in the run. Is --item-column right?")


def _refuse_respelled(before: pa.Array, now: pa.Array, one_is_padded: bool, shared: int, role: str) -> None:
    """`before` and `now` are the ids that only the run has, and only the new log."""
    places = pc.index_in(_loosely(now), _loosely(before))
    twins = len(places) - places.null_count
    if twins > shared or (twins and one_is_padded):
        at = pc.index(places.is_valid(), True).as_py()
        raise UserError(
            f"{twins:,} {role} ids are spelled otherwise than in the run, such as {str(now[at])!r} for "
            f"{str(before[places[at].as_py()])!r}. They differ in leading zeros, decimals, spaces or "
            f"letter case, and would count as new {role}s. Write them as the run has them."
        )


def _loosely(names: pa.Array) -> pa.Array:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(names.cast(ids.TEXT)))
    return pc.replace_substring_regex(text, r"^0*(\d+?)(?:\.0+)?$", r"\1")


def _is_padded(names: pa.Array) -> bool:
    return names.type == ids.TEXT and pc.any(pc.match_substring_regex(names, r"^0\d+$")).as_py()


def _are_numbers(names: pa.Array) -> bool:
    """Whether most ids are digits."""
    return names.type != ids.TEXT or 2 * pc.utf8_is_digit(names).true_count > len(names)
