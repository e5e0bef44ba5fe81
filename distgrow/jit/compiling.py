"""How Numba compiles and runs the kernels, without a lasting change to Numba itself."""

import types
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numba
import torch
from numba.core.compiler import Compiler

from distgrow import caller_state
from distgrow.jit.simd import rows_named_by_width

# NaN keeps its meaning, so that divergence is noticed.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
HELPER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
INLINE: dict[str, Any] = HELPER | {"forceinline": True}


class _Compiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        with rows_named_by_width():
            return super().compile_extra(func)


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Once for a machine and a width, or once for a process if there is nowhere to keep it."""
    dispatcher: Any = numba.njit(pipeline_class=_Compiler, **_OPTIONS, **options)(function)
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """One that runs on the calling thread, and frees the GIL."""
    return _compiled(function, nogil=True)


class parallel_kernel:
    """One whose `prange` runs on as many threads as torch has. They share one OpenMP pool."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parallel = _compiled(function, parallel=True)

    @cached_property
    def _serial(self) -> Callable[..., Any]:
        """Numba ends a fork that calls a parallel kernel. Its cache tells this one apart by the name."""
        twin = types.FunctionType(self._function.__code__, self._function.__globals__)
        twin.__qualname__ = f"{self._function.__qualname__}_serial"
        return _compiled(twin)

    def __call__(self, *arguments: Any) -> Any:
        if caller_state.is_forked():
            return self._serial(*arguments)
        caller_state.note_threads()
        wanted = torch.get_num_threads()
        before = numba.get_num_threads()
        if torch.get_num_threads() != wanted:  # Numba widens the pool as it starts
            torch.set_num_threads(wanted)
        if before == wanted:
            return self._parallel(*arguments)
        numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        try:
            return self._parallel(*arguments)
        finally:
            numba.set_num_threads(before)
