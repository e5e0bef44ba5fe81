"""A process's memory: arrays that may outgrow it, and what the allocator does with freed pages."""

import ctypes
import gc
import mmap
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import pyarrow as pa

from distgrow import process
from distgrow.errors import UserError

IN_MEMORY = 256 << 20  # bytes
_TRIM_THRESHOLD = -1  # as `mallopt` numbers them
_MMAP_THRESHOLD = -3
_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes() -> int:
    """The machine's memory, or its container's."""
    limits = (path.read_text().strip() for path in _LIMITS if path.exists())
    return min(psutil.virtual_memory().total, *(int(text) for text in limits if text.isdecimal()), 2**62)


def mapped_array(length: int, kind: Any, reserved: bool = False) -> np.ndarray:
    """Zeros in a file of `TMPDIR` that has no name. The system keeps in memory what there is room for."""
    with tempfile.TemporaryFile() as file:
        size = file.truncate(max(1, length * np.dtype(kind).itemsize))
        if reserved:  # or a full disk would end the process at some later write
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise UserError(
                    f"Cannot put {size:,} bytes in {tempfile.gettempdir()}: {error}. Set TMPDIR."
                ) from error
        return np.frombuffer(mmap.mmap(file.fileno(), 0), kind, length)


def large_array(length: int, kind: Any) -> np.ndarray:
    return (mapped_array if length * np.dtype(kind).itemsize > IN_MEMORY else np.zeros)(length, kind)


def nameless_file(size: int) -> IO[bytes]:
    """In memory if `size` bytes are few, so that no folder need be writable."""
    if size <= IN_MEMORY and hasattr(os, "memfd_create"):
        return open(os.memfd_create("distgrow"), "w+b")
    return tempfile.TemporaryFile()


def path_of(file: IO[bytes]) -> Path:
    """For a library that opens files by name."""
    file.flush()
    return Path(f"/dev/fd/{file.fileno()}")


def _keep_freed(together: int, each: int) -> None:
    """How many freed bytes glibc holds on to, and the largest block among them."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if process.owned:  # it cannot be undone
        libc.mallopt(_TRIM_THRESHOLD, together)
        libc.mallopt(_MMAP_THRESHOLD, each)
    libc.malloc_trim(together)


def reuse_memory() -> None:
    """Otherwise every step faults its tensors' pages in again."""
    _keep_freed(256 << 20, 32 << 20)


def release_memory() -> None:
    """Between stages, whose needs would otherwise add up. It lasts until `reuse_memory`."""
    gc.collect(1)
    pa.default_memory_pool().release_unused()
    _keep_freed(16 << 20, 4 << 20)


def peak_bytes() -> int:
    """The most memory that this process has had, with the pages of mapped files."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
