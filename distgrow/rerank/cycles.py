"""The chance of a permutation after t steps of the random walk by swaps.

It depends only on the permutation's *cycle type*, the lengths of its cycles, and there are far fewer types
than permutations. A type is looked up by a *key*: the sum of a random 64-bit number for each cycle's length.
A swap joins two cycles or cuts one in two, so the key after it takes three additions.
"""

import functools
import itertools
import math
from collections import Counter

import numpy as np

from distgrow.data import noise

CycleType = tuple[int, ...]  # the cycles' lengths, sorted


def keys_around(permutations: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[lists, 1 + swaps] the key of each permutation, and of it after each swap of `first` and `second`."""
    length = permutations.shape[1]
    key_of_length = _cycle_keys(np.arange(2 * length + 1))
    distance = _distances(permutations)
    cycle_length = distance.diagonal(0, 1, 2)  # [lists, places] of the cycle that each place is in
    leads_its_cycle = (distance > 0).argmax(2) == np.arange(length)
    own_key = (key_of_length[cycle_length] * leads_its_cycle).sum(1, keepdims=True)

    first_length = cycle_length[:, first]
    second_length = cycle_length[:, second]
    cut_length = distance[:, first, second]  # zero where the two places are in different cycles
    without_first = own_key - key_of_length[first_length]
    if_cut = key_of_length[cut_length] + key_of_length[first_length - cut_length]
    if_joined = key_of_length[first_length + second_length] - key_of_length[second_length]
    return np.hstack([own_key, without_first + np.where(cut_length > 0, if_cut, if_joined)])


def chance(keys: np.ndarray, lengths: np.ndarray, t: np.ndarray, beta: float, steps: int) -> np.ndarray:
    """Q̄_t of permutations with these keys [lists, n], for each list's length and t ≤ `steps`."""
    result = np.zeros(keys.shape)
    for length in np.unique(lengths):
        type_keys, table = _chance_table(int(length), beta, steps)
        lists = lengths == length
        types = np.searchsorted(type_keys, keys[lists]).clip(max=len(type_keys) - 1)
        is_reachable = type_keys[types] == keys[lists]
        result[lists] = np.where(is_reachable, table[t[lists, None], types], 0)
    return result


def _cycle_keys(lengths: np.ndarray) -> np.ndarray:
    """What a cycle of each length adds to a key. Fixed points add nothing, so padding changes no key."""
    return np.where(lengths > 1, noise.mix(lengths, 0), np.uint64(0))


def _distances(permutations: np.ndarray) -> np.ndarray:
    """[lists, from, to] the fewest applications, at least one, that lead from a place to another, or 0."""
    lists, length = permutations.shape
    distance = np.zeros((lists, length, length), np.int64)
    reached = permutations
    for applications in range(1, length + 1):
        known = np.take_along_axis(distance, reached[..., None], 2)
        np.put_along_axis(distance, reached[..., None], np.where(known > 0, known, applications), 2)
        reached = np.take_along_axis(permutations, reached, 1)
    return distance


def _types_after_a_swap(cycles: CycleType) -> Counter[CycleType]:
    """The types that one swap leads to, and for each the number of ordered pairs of places that do."""
    result: Counter[CycleType] = Counter()
    count = Counter(cycles)

    def add(removed: list[int], added: list[int], pairs: int) -> None:
        if pairs:
            lengths = count - Counter(removed) + Counter(added)
            result[tuple(sorted(lengths.elements()))] += pairs

    for a, b in itertools.product(count, count):  # places in two cycles join them
        other_cycles = count[b] - 1 if a == b else count[b]
        add([a, b], [a + b], a * count[a] * b * other_cycles)
    for a in count:  # places in one cycle cut it
        for cut in range(1, a):
            add([a], [cut, a - cut], a * count[a])
    return result


@functools.cache
def _chance_table(length: int, beta: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys of the types within reach, and one such permutation's chance [steps + 1, types]."""
    neighbours = functools.cache(_types_after_a_swap)
    stay_chance = 1 - beta if length > 1 else 1.0
    pair_chance = beta / max(1, math.comb(length, 2)) / 2  # of one ordered pair of places

    identity = (1,) * length
    by_step: list[dict[CycleType, float]] = [{identity: 1.0}]
    for _ in range(steps):
        before = by_step[-1]
        reachable = set(before).union(*map(neighbours, before))
        after = {}
        for cycles in reachable:
            inflow = sum(pairs * before.get(other, 0) for other, pairs in neighbours(cycles).items())
            after[cycles] = stay_chance * before.get(cycles, 0) + pair_chance * inflow
        by_step.append(after)

    types = list(by_step[-1])
    keys = np.array([_cycle_keys(np.array(cycles)).sum() for cycles in types])
    table = np.array([[chances.get(cycles, 0) for cycles in types] for chances in by_step])
    order = np.argsort(keys)
    return keys[order], table[:, order]
