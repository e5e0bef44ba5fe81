"""Files in object storage, such as `s3://` and `gs://`, through pyarrow."""

from __future__ import annotations

import fcntl
import fnmatch
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs
import tenacity

from distgrow.errors import UserError
from distgrow.host_memory import path_of
from distgrow.storage.uris import Uri, redacted, without_secrets

T = TypeVar("T")
_BLOCK = 16 << 20
_PASSING = (
    "NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|UNKNOWN|UNAVAILABLE|curlCode"
    "|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"  # GCS takes one write a second to an object
)
_REWRITES = 5  # that one reading of an object outlasts


def _patiently(call: Callable[..., T], *arguments: Any) -> T:
    """Sit out an outage."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_message(match=f"(?s).*({_PASSING})"),
        stop=tenacity.stop_after_delay(float(os.environ.get("DISTGROW_OUTAGE_SECONDS", 120))),
        wait=tenacity.wait_exponential(0.2, max=5),
        reraise=True,
    )
    return retrying(call, *arguments)


@functools.cache
def _opened(root: str, process: int) -> tuple[pyarrow.fs.FileSystem, PurePosixPath]:
    """A fork must not share its parent's connections."""
    if (uri := Uri.of(root)) is None:
        raise UserError("A URI starts with its scheme, such as s3://.")
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri.escaped)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot open {uri.shown}: {redacted(str(error), [root])}") from None
    return filesystem, PurePosixPath(path)


@dataclass(frozen=True, order=True, repr=False)
class Remote:
    """The part of `Path`'s interface that distgrow uses. An object appears whole or not at all."""

    root: str  # a URI, as the user gave it
    below: PurePosixPath = PurePosixPath()  # noqa: RUF009

    def __truediv__(self, name: str) -> Remote:
        return Remote(self.root, self.below / name)

    def __repr__(self) -> str:
        return "/".join([without_secrets(self.root).rstrip("/"), *self.below.parts])

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return _opened(self.root, os.getpid())[0]

    @property
    def key(self) -> str:
        return str(_opened(self.root, os.getpid())[1] / self.below)

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def _is_gcs(self) -> bool:
        return bool(self.filesystem.type_name == "gcs")

    def _info(self) -> pyarrow.fs.FileInfo:
        return _patiently(self.filesystem.get_file_info, self.key)

    def exists(self) -> bool:
        return bool(self._info().type != pyarrow.fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type == pyarrow.fs.FileType.Directory)

    def iterdir(self) -> Iterator[Remote]:
        """GCS lists a folder only through the objects below it."""
        inside = pyarrow.fs.FileSelector(self.key, allow_not_found=True, recursive=self._is_gcs)
        entries = _patiently(self.filesystem.get_file_info, inside)
        below = (PurePosixPath(entry.path).relative_to(self.key).parts for entry in entries)
        return (self / name for name in dict.fromkeys(parts[0] for parts in below if parts))

    def glob(self, pattern: str) -> Iterator[Remote]:
        return (entry for entry in self.iterdir() if fnmatch.fnmatch(entry.name, pattern))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder exists once it has an object."""

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        def read() -> bytes:
            with self.filesystem.open_input_file(self.key) as file:
                file.seek(start)
                return bytes(file.read(size))

        # GCS pins a reading to one version of the object, which is gone if it is rewritten just then.
        for _ in range(_REWRITES if self._is_gcs else 0):
            with suppress(FileNotFoundError):
                return _patiently(read)
            if not self.exists():
                break
        return _patiently(read)

    def write_bytes(self, content: bytes) -> None:
        def write() -> None:
            with self.filesystem.open_output_stream(self.key, compression=None) as file:
                file.write(content)

        _patiently(write)

    def touch(self) -> None:
        self.write_bytes(b"")

    def upload(self, source: Path) -> None:
        """A file, or a flat folder, whose JSON files go last: they say that the rest is there."""
        if source.is_dir():
            for inner in sorted(source.iterdir(), key=lambda inner: inner.suffix == ".json"):
                (self / inner.name).upload(inner)
            return
        copy = functools.partial(pyarrow.fs.copy_files, destination_filesystem=self.filesystem)
        _patiently(copy, str(source), self.key)

    def remove(self) -> None:
        is_folder = self.is_dir()
        if is_folder and self._is_gcs:  # there pyarrow deletes only a folder that has a marker object
            for entry in self.iterdir():
                entry.remove()
            is_folder = self.is_dir()
        with suppress(FileNotFoundError):
            if is_folder or self.exists():
                _patiently(self.filesystem.delete_dir if is_folder else self.filesystem.delete_file, self.key)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """A local copy, which is gone once nothing maps it. Processes that ask together share one."""
        info = self._info()
        if not info.is_file:
            raise FileNotFoundError("there is no such object")
        version = hashlib.sha256(
            f"{os.getuid()} {self.root} {self.below} {info.size} {info.mtime_ns}".encode()
        ).hexdigest()
        shared = Path(tempfile.gettempdir(), f"distgrow-{version}")
        with open(os.open(shared, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as copy:

            def download() -> None:
                copy.seek(0)
                with self.filesystem.open_input_stream(self.key, compression=None) as source:
                    shutil.copyfileobj(source, copy, _BLOCK)
                copy.flush()

            if os.fstat(copy.fileno()).st_uid != os.getuid():
                raise PermissionError(f"{shared} belongs to another user")
            fcntl.flock(copy, fcntl.LOCK_EX)
            try:
                if os.fstat(copy.fileno()).st_size != info.size:
                    _patiently(download)
            finally:
                shared.unlink(missing_ok=True)
                fcntl.flock(copy, fcntl.LOCK_UN)
            yield path_of(copy)
