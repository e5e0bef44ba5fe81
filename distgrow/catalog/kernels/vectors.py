"""The inner loops that the Numba kernels share, shaped so that LLVM vectorises them."""

from typing import Any

import numba
import numpy as np
import torch

# Sums may be reordered, but NaN and infinity keep their meaning: a diverged run must be noticed.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "cache": True,
}


@numba.njit(**OPTIONS)
def logits_of(query: np.ndarray, rows: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """out = rows·query + bias."""
    for r in range(len(rows)):
        total = np.float32(0)
        for k in range(len(query)):
            total += query[k] * rows[r, k]
        out[r] = total + bias[r]


@numba.njit(**OPTIONS)
def combine(coefficients: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """out += coefficients·rows."""
    for r in range(len(rows)):
        for k in range(len(out)):
            out[k] += coefficients[r] * rows[r, k]


@numba.njit(**OPTIONS)
def exponentiate(values: np.ndarray, shift: np.float32, out: np.ndarray) -> np.float32:
    """out = exp(values − shift), for values up to `shift`; returns the sum. libm's exp is scalar."""
    total = np.float32(0)
    for r in range(len(values)):
        x = (values[r] - shift) * np.float32(1.4426950408889634)
        x = np.float32(-80) if x < -80 else x
        whole = np.rint(x)
        f = x - whole
        power = np.float32(1.5403530e-4)  # 2^f by its series, to 2e-7
        power = power * f + np.float32(1.3333558e-3)
        power = power * f + np.float32(9.6181291e-3)
        power = power * f + np.float32(5.5504109e-2)
        power = power * f + np.float32(2.4022651e-1)
        power = power * f + np.float32(6.9314718e-1)
        power = power * f + np.float32(1)
        out[r] = power * np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)
        total += out[r]
    return total


@numba.njit(**OPTIONS)
def largest(values: np.ndarray) -> np.float32:
    peak = values[0]
    for r in range(len(values)):
        peak = values[r] if values[r] > peak else peak
    return peak


def follow_torch_threads() -> None:
    """Numba shares torch's OpenMP pool, and on first use would widen it to every core."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
