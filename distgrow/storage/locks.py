"""One writer at a time in a folder: by a file lock, or in object storage by a lease.

Either way, the writer has a file named by a random token in the folder `LEASES`, which its workers `check`.
Neither a lock nor a lease outlives its process.
"""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.remote import Remote

LOCK = ".lock"
LEASES = ".claims"
NAMES = (LOCK, LEASES)
RENEWAL_SECONDS = 1.2  # GCS takes one write a second to an object
EXPIRY_SECONDS = 8.0  # a lease that is not renewed for so long is a dead process's
_LOCK_RETRY_SECONDS = 0.2


class _Busy(Exception):
    """Another process is the folder's writer. It may be tried again within `retry_seconds`."""

    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds


@contextmanager
def locked(folder: Location, wait: bool = False) -> Iterator[str]:
    """Be the folder's only writer within the block. Yields the token for `check`."""
    with ExitStack() as stack:
        while True:
            token = uuid.uuid4().hex
            attempt = _lease(folder, token) if isinstance(folder, Remote) else _file_lock(folder, token)
            try:
                stack.enter_context(attempt)
                break
            except _Busy as busy:
                if not wait:
                    raise UserError(f"Another distgrow is training in {folder}, or writing there.") from None
                time.sleep(random.uniform(0, busy.retry_seconds))
        yield token


def check(folder: Location, token: str | None) -> None:
    """Refuse to go on if the token is no longer the writer's.

    Workers on other nodes outlive a killed command for a moment, and must not overwrite the next one's files.
    """
    if token is not None and not (folder / LEASES / token).exists():
        raise UserError(f"Another distgrow has taken over {folder}.")


@contextmanager
def _file_lock(folder: Path, token: str) -> Iterator[None]:
    tokens = folder / LEASES
    tokens.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise _Busy(_LOCK_RETRY_SECONDS) from None
    with lock:
        for stale in tokens.iterdir():
            stale.unlink()
        (tokens / token).touch()
        try:
            yield
        finally:
            (tokens / token).unlink(missing_ok=True)


@contextmanager
def _lease(folder: Remote, token: str) -> Iterator[None]:
    """Object storage has no locks. A lease is an object that its holder keeps rewriting while it lives."""
    lease = folder / LEASES / token
    with _kept_renewed(lease):
        if _another_lease_is_live(folder, lease):
            raise _Busy(2 * RENEWAL_SECONDS)
        yield


@contextmanager
def _kept_renewed(lease: Remote) -> Iterator[None]:
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                if not lease.exists():  # another process found it expired
                    return
                lease.write_bytes(uuid.uuid4().bytes)

    try:
        lease.touch()
    except OSError as error:
        raise UserError(f"Cannot write {lease}: {error}") from error
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(OSError):
            lease.remove()


def _another_lease_is_live(folder: Remote, own: Remote) -> bool:
    """Watch the other leases until one is renewed, or all have expired and are removed.

    Contents are compared, never clocks, which differ between machines.
    """
    at_first = _other_leases(folder, own)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while at_first and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 2)
        for lease, content in _other_leases(folder, own).items():
            if lease in at_first and content != at_first[lease]:
                return True
    for expired in at_first:
        files.remove(expired)
    return False


def _other_leases(folder: Remote, own: Remote) -> dict[Location, bytes]:
    contents = {}
    for lease in files.entries(folder / LEASES):
        if lease != own:
            with suppress(FileNotFoundError):
                contents[lease] = lease.read_bytes()
    return contents
