"""One writer at a time in a folder. A claim dies with its process."""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.remote import Remote

NAMES = LOCK, LEASES = ".lock", ".claims"
BEAT = 1.2  # seconds; GCS takes one write a second to an object
SILENCE = 8.0


@contextmanager
def locked(folder: Location, wait: bool = False) -> Iterator[str]:
    """Yields a token for `check`."""
    with ExitStack() as stack:
        while True:
            try:
                token = stack.enter_context(_locked(folder))
                break
            except _Taken:
                if not wait:
                    raise UserError(f"Another distgrow is training in {folder}, or writing there.") from None
                time.sleep(random.uniform(0, 2 * BEAT if isinstance(folder, Remote) else 0.2))
        yield token


class _Taken(Exception):
    pass


@contextmanager
def _locked(folder: Location) -> Iterator[str]:
    token = uuid.uuid4().hex
    mine = folder / LEASES / token
    if isinstance(mine, Remote):
        with _beating(mine):
            if _anyone_else_beats(folder, mine):
                raise _Taken
            yield token
        return
    mine.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(mine.parents[1] / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise _Taken from None
    with held:
        for dead in mine.parent.iterdir():
            dead.unlink()
        mine.touch()
        try:
            yield token
        finally:
            mine.unlink(missing_ok=True)


def check(folder: Location, token: str | None) -> None:
    """Workers on other nodes outlive a killed command for a moment. They must not write over its heir."""
    if token is not None and not (folder / LEASES / token).exists():
        raise UserError(f"Another distgrow has taken over {folder}.")


@contextmanager
def _beating(mine: Remote) -> Iterator[None]:
    """Object storage has no locks, so a claim is an object whose content keeps changing."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT):
            with suppress(OSError):
                if not mine.exists():  # it was given up for dead
                    return
                mine.write_bytes(uuid.uuid4().bytes)

    try:
        mine.touch()
    except OSError as error:
        raise UserError(f"Cannot write {mine}: {error}") from error
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with suppress(OSError):
            mine.remove()


def _anyone_else_beats(folder: Location, mine: Location) -> bool:
    """Contents are compared, never clocks, which differ between machines."""

    def others() -> dict[Location, bytes]:
        found = {}
        for claim in set(files.entries(folder / LEASES)) - {mine}:
            with suppress(FileNotFoundError):
                found[claim] = claim.read_bytes()
        return found

    before, deadline = others(), time.monotonic() + SILENCE
    while before and time.monotonic() < deadline:
        time.sleep(BEAT / 2)
        if any(before.get(claim, content) != content for claim, content in others().items()):
            return True
    for dead in before:
        files.remove(dead)
    return False
