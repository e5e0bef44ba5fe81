"""Find where a log without times repeats the end of a run's events."""

from pathlib import Path

import numpy as np

from distgrow.data.arrays import containing, ranges
from distgrow.data.prepared import Prepared
from distgrow.data.subsets import subset
from distgrow.jit.annotations import IntArray
from distgrow.jit.compiling import kernel

# A user may really meet their last few items again. That is an overlap if it is this long, or this common.
_SURE_LENGTH = 5
_SURE_SHARE = 0.9


def without_overlap(both: Prepared, folder: Path | None) -> Prepared:
    """Drop the `new` events with which a user goes through the end of their old ones again."""
    assert both.new is not None
    start = both.offsets[:-1]
    stop = both.offsets[1:]
    first_new = stop - np.bincount(containing(both.offsets, np.flatnonzero(both.new)), minlength=len(stop))
    lengths = np.zeros(len(stop), np.int64)
    _find_overlaps(both.item, start, first_new, stop, lengths)

    users_in_both = np.count_nonzero((start < first_new) & (first_new < stop))
    if np.count_nonzero(lengths) < _SURE_SHARE * users_in_both:
        lengths[lengths < _SURE_LENGTH] = 0
    if not lengths.any():
        return both
    keep = np.ones(len(both.item), bool)
    keep[ranges(first_new, lengths)] = False
    return subset(both, keep, folder)


@kernel
def _find_overlaps(
    events: IntArray, start: IntArray, first_new: IntArray, stop: IntArray, lengths: IntArray
) -> None:
    """The longest end of each user's old events that their new ones begin with, by Knuth-Morris-Pratt."""
    for user in range(len(start)):
        most = min(first_new[user] - start[user], stop[user] - first_new[user])
        new = events[first_new[user] : first_new[user] + most]
        borders = np.zeros(most, np.int64)  # of each prefix: its longest proper one that is also its suffix
        matched = 0
        for place in range(1, most):
            while matched and new[place] != new[matched]:
                matched = borders[matched - 1]
            if new[place] == new[matched]:
                matched += 1
            borders[place] = matched

        matched = 0
        for item in events[first_new[user] - most : first_new[user]]:
            while matched and item != new[matched]:
                matched = borders[matched - 1]
            if item == new[matched]:
                matched += 1
        lengths[user] = matched
