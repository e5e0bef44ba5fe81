"""The kernel that finds the runs of equal times around some events."""

import numpy as np

from distgrow.jit.annotations import IntArray
from distgrow.jit.compiling import kernel


@kernel
def find_equal_times(
    time: np.ndarray, first: IntArray, last: IntArray, events: IntArray, start: IntArray, stop: IntArray
) -> None:
    for index, event in enumerate(events):
        if index > 0 and start[index - 1] <= event < stop[index - 1]:
            start[index] = start[index - 1]
            stop[index] = stop[index - 1]
            continue
        low = event
        while low > first[index] and time[low - 1] == time[event]:
            low -= 1
        high = event + 1
        while high < last[index] and time[high] == time[event]:
            high += 1
        start[index] = low
        stop[index] = high
