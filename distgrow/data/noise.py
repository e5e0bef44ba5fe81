"""Random numbers that are a function of a key, so that they do not depend on which worker draws them."""

import numpy as np


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys, unrelated to those of any other salt (the SplitMix64 finaliser)."""
    # As an array, the product wraps around without the warning that a scalar would give.
    increment = np.array(salt + 1, np.uint64, ndmin=1) * np.uint64(0x9E3779B97F4A7C15)
    z = keys.astype(np.uint64) + increment
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """A float64 strictly between 0 and 1 for each key."""
    top_52_bits = mix(keys, salt) >> np.uint64(12)
    return (top_52_bits + 0.5) / 2.0**52
