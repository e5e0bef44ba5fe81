"""What the network is told of an event besides its item, as rows of one small embedding table.

A basket is read in a random order, and events of every type are learned as targets. So that the network can
still be asked for the next visit's events of the wanted types, each input also says what kind of event
follows it. After a history's last event, that is always the wanted kind.
"""

import numpy as np

from distgrow.data.histories import Histories

FEATURE = "event_codes"  # its name among a batch's features

# The gap since the previous event: none before it, or the binary logarithm of one plus the seconds.
_GAPS = 28
_FIRST_EVENT = _GAPS - 1
# What follows: 1 is added for an event of the same basket, and 2 for one of a type that is not wanted.
_FOLLOWING = _GAPS
# A type has one row in each of two ranges, so that hardly any two share both.
_TYPES = _FOLLOWING + 4
_TYPE_ROWS = 61
CODES = _TYPES + 2 * _TYPE_ROWS


def event_codes(
    histories: Histories, places: np.ndarray, events: np.ndarray, following: np.ndarray
) -> np.ndarray:
    """[..., codes] for `events` that are read at `places`. Those differ only within a shuffled basket.

    `following` is the event that is read next, or the history's stop. The arrays' shapes broadcast with those
    of the histories' `start` and `stop`.
    """
    schema = histories.schema
    codes = []
    if schema.has_clock:
        codes.append(_gap_codes(histories, places))

    is_last = following >= histories.stop
    following = np.where(is_last, events, following)
    kind = np.zeros(events.shape, np.int64)
    if schema.baskets and histories.time is not None:
        kind[histories.time[following] == histories.time[events]] += 1
    if histories.type is not None:
        kind[~schema.is_target(histories.type[following])] += 2
        types = histories.type[events].astype(np.int64)
        codes.append(_TYPES + types % _TYPE_ROWS)
        codes.append(_TYPES + _TYPE_ROWS + types // _TYPE_ROWS % _TYPE_ROWS)
    codes.append(_FOLLOWING + np.where(is_last, 0, kind))
    return np.stack(codes, axis=-1)


def _gap_codes(histories: Histories, events: np.ndarray) -> np.ndarray:
    previous = np.maximum(events - 1, histories.start)
    gaps = np.maximum(histories.seconds(events) - histories.seconds(previous), 0)
    codes = np.minimum(np.ceil(np.log2(1 + gaps)), _FIRST_EVENT - 1).astype(np.int64)
    return np.where(events > histories.start, codes, _FIRST_EVENT)
