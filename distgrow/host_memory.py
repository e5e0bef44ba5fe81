"""A process's memory: arrays that may outgrow it, and what the allocator does with freed pages."""

import ctypes
import gc
import mmap
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
import psutil
import pyarrow as pa
from numpy.typing import DTypeLike

from distgrow import process
from distgrow.errors import UserError

IN_MEMORY = 256 << 20  # bytes of one array or working file; a larger one goes to disk
# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def host_bytes() -> int:
    """The machine's memory, or its container's."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        if path.exists():
            text = path.read_text().strip()
            if text.isdecimal():  # and not `max`
                limits.append(int(text))
    return min(limits)


def mapped_array(length: int, dtype: DTypeLike, reserved: bool = False) -> np.ndarray:
    """Zeros in a file of `TMPDIR` that has no name. The system keeps in memory what there is room for.

    `reserved` takes the disk space now. Otherwise a full disk ends the process at some later write.
    """
    with tempfile.TemporaryFile() as file:
        size = file.truncate(max(1, length * np.dtype(dtype).itemsize))
        if reserved:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise UserError(
                    f"Cannot put {size:,} bytes in {tempfile.gettempdir()}: {error}. Set TMPDIR."
                ) from error
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype, length)


def large_array(length: int, dtype: DTypeLike) -> np.ndarray:
    """Zeros, which are mapped from disk if they are many."""
    if length * np.dtype(dtype).itemsize > IN_MEMORY:
        return mapped_array(length, dtype)
    return np.zeros(length, dtype)


def nameless_file(size: int) -> IO[bytes]:
    """A working file for about `size` bytes. A small one is in memory, so no folder need be writable."""
    if size <= IN_MEMORY and hasattr(os, "memfd_create"):
        return open(os.memfd_create("distgrow"), "w+b")
    return tempfile.TemporaryFile()


def path_of(file: IO[bytes]) -> Path:
    """A path to an open file, for a library that opens files by name."""
    file.flush()
    return Path(f"/dev/fd/{file.fileno()}")


def _keep_freed(total_bytes: int, largest_block: int) -> None:
    """Tell glibc how much freed memory to keep for reuse, and hand the rest back."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if process.owned:  # it cannot be undone, so a caller's process is left alone
        libc.mallopt(_M_TRIM_THRESHOLD, total_bytes)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_block)
    libc.malloc_trim(total_bytes)


def reuse_memory() -> None:
    """Keep freed memory for reuse. Otherwise every step faults its tensors' pages in again."""
    _keep_freed(total_bytes=256 << 20, largest_block=32 << 20)


def release_memory() -> None:
    """Hand freed memory back, from now until `reuse_memory`. Otherwise the needs of stages would add up."""
    gc.collect(1)
    pa.default_memory_pool().release_unused()
    _keep_freed(total_bytes=16 << 20, largest_block=4 << 20)


def peak_bytes() -> int:
    """The most memory that this process has had, with the pages of mapped files."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return kibibytes << 10
