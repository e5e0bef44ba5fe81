"""distgrow in someone else's process: it works whatever they have set, and leaves that as it was."""

import functools
import inspect
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
_threads_began_in: int | None = None  # a process


def is_forked() -> bool:
    """Whether this is a fork of a process with OpenMP threads, for which it would wait for ever."""
    return _threads_began_in not in (None, os.getpid())


def note_threads() -> None:
    global _threads_began_in
    _threads_began_in = _threads_began_in or os.getpid()


class _Float32:
    """torch has one default type for all threads, so the last call to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._before: Any = None

    @contextmanager
    def __call__(self, torch: Any) -> Iterator[None]:
        with self._lock:
            if not self._calls:
                self._before = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls and self._before != torch.float32:
                    torch.set_default_dtype(self._before)


_float32 = _Float32()


@contextmanager
def usual_settings() -> Iterator[None]:
    """NumPy's and torch's, as they are in a fresh process."""
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        if torch := sys.modules.get("torch"):  # or else nobody has changed it
            note_threads()
            stack.enter_context(_float32(torch))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            if is_forked():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
        yield


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For an import that draws from the generator which the caller may have seeded."""
    before = random.getstate()
    try:
        yield
    finally:
        random.setstate(before)


def entry_point(function: Function) -> Function:
    """A function that users call. A generator hands their settings back while it waits."""

    def call(*arguments: Any, **options: Any) -> Any:
        with usual_settings():
            return function(*arguments, **options)

    def generate(*arguments: Any, **options: Any) -> Iterator[Any]:
        items = function(*arguments, **options)
        while True:
            with usual_settings():
                item = next(items, None)
            if item is None:
                return
            yield item

    return cast(
        Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)
    )


class PickledWhole:
    """Pickles as plain bytes. Ray would make its arrays read-only, and torch would move them to /dev/shm."""

    def __getstate__(self) -> bytes:
        return pickle.dumps(vars(self), protocol=5)

    @entry_point
    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
