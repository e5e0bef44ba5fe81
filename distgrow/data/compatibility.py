"""Check that a new log fits a run's: the same kind of times, and ids that are spelled the same way."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import clocks
from distgrow.data.id_values import TEXT
from distgrow.data.ids import IdIndex
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError
from distgrow.messages import logger


def check_times(old: Prepared, new: Prepared) -> None:
    if old.has_times != new.has_times:
        raise UserError("Of the run's log and the new one, only one has a time column.")
    if not old.has_times:
        return
    if clocks.is_number(old.time.type) != clocks.is_number(new.time.type):
        raise UserError(
            f"The times have different units: the run's look like {old.time[0]}, and the new log's like "
            f"{new.time[0]}. Write both as dates, or both as numbers."
        )
    clocks.check_same_unit({"the run": old.time, "the new log": new.time})
    old_zone = clocks.zone_of(old.time.type)
    new_zone = clocks.zone_of(new.time.type)
    if bool(old_zone) != bool(new_zone):
        logger.warning(
            "Only one of the two logs has a time zone, so both are taken to be in %s.", old_zone or new_zone
        )


def check_types(old: Prepared, new: Prepared) -> None:
    if old.type is not None and new.type is None:
        logger.warning(
            "The run's events have types and the new ones have none, so --target-types matches none of them. "
            "--event-column names their column."
        )


def check_ids(old: Prepared, new: Prepared) -> None:
    """Refuse ids that are spelled in a new way, which would double every user or item."""
    _check_role(old.user_ids, new.user_ids, "user")
    _check_role(old.item_ids, new.item_ids, "item")
    if (IdIndex(old.item_ids).find(new.item_ids) < 0).all():
        logger.warning("None of the new log's items is in the run. Is --item-column right?")


def _check_role(old: pa.Array, new: pa.Array, role: str) -> None:
    check_spelling(old, new, role, "the run")
    if _are_mostly_digits(old) != _are_mostly_digits(new) and (IdIndex(old).find(new) < 0).all():
        raise UserError(
            f"The run's {role} ids look like {str(old[0])!r}, the new log's like {str(new[0])!r}, "
            f"and none is in both. Is --{role}-column right?"
        )


def check_spelling(old: pa.Array, new: pa.Array, role: str, source: str) -> None:
    """Refuse `new` ids that are the `old` ones of a `source` in another spelling."""
    if old.type != TEXT and new.type != TEXT:
        return
    old_codes = IdIndex(old).find(new)
    is_shared = old_codes >= 0
    shared = int(np.count_nonzero(is_shared))
    is_only_old = np.ones(len(old), bool)
    is_only_old[old_codes[is_shared]] = False
    only_old = old.filter(is_only_old)
    only_new = new.filter(~is_shared)

    # A twin is a new id that differs from an old one only in its spelling. A few may be real ids.
    twin_index = pc.index_in(_normalized(only_new), _normalized(only_old))
    twins = len(twin_index) - twin_index.null_count
    if twins > shared or (twins and _has_leading_zeros(old) != _has_leading_zeros(new)):
        first = pc.index(twin_index.is_valid(), True).as_py()
        new_spelling = str(only_new[first])
        old_spelling = str(only_old[twin_index[first].as_py()])
        raise UserError(
            f"{twins:,} {role} ids are spelled otherwise than in {source}, such as {new_spelling!r} for "
            f"{old_spelling!r}. They differ in leading zeros, decimals, spaces or "
            f"letter case, and would count as new {role}s. Write them as {source} has them."
        )


def _normalized(ids: pa.Array) -> pa.Array:
    """In lower case, and without spaces around them, leading zeros or a trailing `.0`."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(ids.cast(TEXT)))
    return pc.replace_substring_regex(text, r"^0*(\d+?)(?:\.0+)?$", r"\1")


def _has_leading_zeros(ids: pa.Array) -> bool:
    return ids.type == TEXT and pc.any(pc.match_substring_regex(ids, r"^0\d+$")).as_py()


def _are_mostly_digits(ids: pa.Array) -> bool:
    return ids.type != TEXT or pc.utf8_is_digit(ids).true_count > len(ids) / 2
