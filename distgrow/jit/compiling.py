"""How Numba compiles and runs the kernels, without a lasting change to Numba itself.

Python calls functions that are decorated with `kernel` or `parallel_kernel`. Functions that only kernels
call are decorated with `numba.njit(**HELPER)`, or with `numba.njit(**INLINE)` if they are short.
"""

import types
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numba
import torch
from numba.core.compiler import Compiler, CompileResult

from distgrow import caller_state
from distgrow.jit.rows import rows_named_by_width

# NumPy's error model and no fastmath: NaN keeps its meaning, so that divergence is noticed.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
HELPER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
INLINE: dict[str, Any] = HELPER | {"forceinline": True}


class _Compiler(Compiler):
    """Numba's own pipeline, run under `rows_named_by_width`."""

    def compile_extra(self, func: Callable[..., Any]) -> CompileResult:
        with rows_named_by_width():
            return super().compile_extra(func)


def _jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles at the first call with each width of rows, and caches the result on disk."""
    dispatcher: Any = numba.njit(pipeline_class=_Compiler, **_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a kernel that runs on the calling thread, and releases the GIL."""
    return _jit(function, nogil=True)


class parallel_kernel:
    """A decorator for a kernel whose `prange` runs on as many threads as torch has.

    Numba and torch share one OpenMP pool. A call leaves the thread counts of both as it found them.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parallel = _jit(function, parallel=True)

    @cached_property
    def _serial(self) -> Callable[..., Any]:
        """The same kernel on one thread, since Numba aborts a forked process that calls a parallel one."""
        duplicate = types.FunctionType(self._function.__code__, self._function.__globals__)
        # Numba's cache tells the two apart by their names only.
        duplicate.__qualname__ = f"{self._function.__qualname__}_serial"
        return _jit(duplicate)

    def __call__(self, *arguments: Any) -> Any:
        if caller_state.is_forked():
            return self._serial(*arguments)
        caller_state.note_threads()
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()
        if torch.get_num_threads() != torch_threads:  # Numba widens the shared pool as it starts
            torch.set_num_threads(torch_threads)
        if numba_threads == torch_threads:
            return self._parallel(*arguments)
        max_threads = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
        numba.set_num_threads(min(torch_threads, max_threads))
        try:
            return self._parallel(*arguments)
        finally:
            numba.set_num_threads(numba_threads)
