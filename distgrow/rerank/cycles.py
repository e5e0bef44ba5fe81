"""The random walk by swaps, through cycle types: after t steps, a permutation's chance depends on no more.

A type is known by a key, the sum of a random 64-bit number for each cycle's length. A swap joins two cycles
or cuts one, so the key after it takes three additions.
"""

import functools
import itertools
import math
from collections import Counter

import numpy as np

from distgrow.data import noise

CycleType = tuple[int, ...]


def _key(lengths: np.ndarray) -> np.ndarray:
    """Fixed points count for nothing, so padding changes no key."""
    return noise.mix(lengths, 0) * (lengths > 1)


def _after_a_swap(cycles: CycleType) -> Counter[CycleType]:
    """The types that one swap leads to, and twice the number of swaps that lead to each."""
    result: Counter[CycleType] = Counter()
    count = Counter(cycles)

    def add(gone: list[int], new: list[int], ways: int) -> None:
        if ways:
            result[tuple(sorted((count - Counter(gone) + Counter(new)).elements()))] += ways

    for a, b in itertools.product(count, count):
        add([a, b], [a + b], a * count[a] * b * (count[b] - (a == b)))
    for a in count:
        for cut in range(1, a):
            add([a], [cut, a - cut], a * count[a])
    return result


@functools.cache
def _walk(length: int, beta: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys of the types within reach, and one permutation's chance [steps + 1, types]."""
    neighbours, move = functools.cache(_after_a_swap), beta / max(1, math.comb(length, 2)) / 2
    chances: list[dict[CycleType, float]] = [{(1,) * length: 1.0}]
    for _ in range(steps):
        last = chances[-1]
        chances.append(
            {
                cycles: (1 - beta * (length > 1)) * last.get(cycles, 0)
                + move * sum(ways * last.get(other, 0) for other, ways in neighbours(cycles).items())
                for cycles in set(last).union(*map(neighbours, last))
            }
        )
    keys = np.array([_key(np.array(cycles)).sum() for cycles in chances[-1]])
    table = np.array([[step.get(cycles, 0) for cycles in chances[-1]] for step in chances])
    return np.sort(keys), table[:, np.argsort(keys)]


def keys_around(permutations: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[lists, 1 + swaps] the key of each permutation, and of it after each swap of places."""
    count, length = permutations.shape
    apart, at = np.zeros((count, length, length), np.int64), permutations
    for turns in range(1, length + 1):  # the fewest turns from one place to another; 0 across cycles
        known = np.take_along_axis(apart, at[..., None], 2)
        np.put_along_axis(apart, at[..., None], np.where(known, known, turns), 2)
        at = np.take_along_axis(permutations, at, 1)
    cycle, key = apart.diagonal(0, 1, 2), _key(np.arange(2 * length + 1))
    leads = (apart > 0).argmax(2) == np.arange(length)
    own = (key[cycle] * leads).sum(1, keepdims=True)
    a, b, cut = cycle[:, first], cycle[:, second], apart[:, first, second]
    return np.hstack([own, own - key[a] + np.where(cut, key[cut] + key[a - cut], key[a + b] - key[b])])


def chance(keys: np.ndarray, lengths: np.ndarray, t: np.ndarray, beta: float, steps: int) -> np.ndarray:
    """Q̄_t of permutations with these keys [lists, n], for each list's length and t ≤ `steps`."""
    result = np.zeros(keys.shape)
    for length in np.unique(lengths):
        known, table = _walk(int(length), beta, steps)
        which = lengths == length
        places = np.searchsorted(known, keys[which]).clip(max=len(known) - 1)
        result[which] = table[t[which, None], places] * (known[places] == keys[which])
    return result
