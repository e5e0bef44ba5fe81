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
from typing import BinaryIO, ParamSpec, TypeVar

import pyarrow as pa
import pyarrow.fs
import tenacity

from distgrow.errors import UserError
from distgrow.host_memory import path_of
from distgrow.storage.uris import Uri, redacted, without_secrets

P = ParamSpec("P")
T = TypeVar("T")
_DOWNLOAD_BUFFER_BYTES = 16 << 20
_TRANSIENT_ERRORS = (
    "NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|UNKNOWN|UNAVAILABLE|curlCode"
    "|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"  # GCS takes one write a second to an object
)
_GCS_READ_ATTEMPTS = 5


def _with_retries(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Repeat a call through an outage, for up to `DISTGROW_OUTAGE_SECONDS`."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_message(match=f"(?s).*({_TRANSIENT_ERRORS})"),
        stop=tenacity.stop_after_delay(float(os.environ.get("DISTGROW_OUTAGE_SECONDS", 120))),
        wait=tenacity.wait_exponential(0.2, max=5),
        reraise=True,
    )
    return retrying(call, *args, **kwargs)


@functools.cache
def _connect(root: str, pid: int) -> tuple[pyarrow.fs.FileSystem, PurePosixPath]:
    """A URI's file system, and its path in that. `pid` keeps a fork from sharing its parent's connections."""
    uri = Uri.of(root)
    if uri is None:
        raise UserError("A URI starts with its scheme, such as s3://.")
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri.escaped)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot open {uri.shown}: {redacted(str(error), [root])}") from None
    return filesystem, PurePosixPath(path)


@dataclass(frozen=True, order=True, repr=False)
class Remote:
    """A path in object storage, with the part of `Path`'s interface that distgrow uses.

    An object appears whole or not at all. As text, it has none of its URI's credentials or options.
    """

    root: str  # a URI, as the user gave it
    below: PurePosixPath = PurePosixPath()  # noqa: RUF009

    def __truediv__(self, name: str) -> Remote:
        return Remote(self.root, self.below / name)

    def __repr__(self) -> str:
        return "/".join([without_secrets(self.root).rstrip("/"), *self.below.parts])

    @property
    def has_secrets(self) -> bool:
        """Whether its URI has credentials or options."""
        return self.root.rstrip("/") != without_secrets(self.root).rstrip("/")

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        filesystem, _ = _connect(self.root, os.getpid())
        return filesystem

    @property
    def key(self) -> str:
        """Its path in the `filesystem`, from the bucket on."""
        _, root_path = _connect(self.root, os.getpid())
        return str(root_path / self.below)

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def _is_gcs(self) -> bool:
        return bool(self.filesystem.type_name == "gcs")

    def _info(self) -> pyarrow.fs.FileInfo:
        return _with_retries(self.filesystem.get_file_info, self.key)

    def exists(self) -> bool:
        return bool(self._info().type != pyarrow.fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type == pyarrow.fs.FileType.Directory)

    def iterdir(self) -> Iterator[Remote]:
        # GCS lists a folder only through the objects below it.
        selector = pyarrow.fs.FileSelector(self.key, allow_not_found=True, recursive=self._is_gcs)
        entries = _with_retries(self.filesystem.get_file_info, selector)
        relative_paths = [PurePosixPath(entry.path).relative_to(self.key) for entry in entries]
        names = dict.fromkeys(path.parts[0] for path in relative_paths if path.parts)
        return (self / name for name in names)

    def glob(self, pattern: str) -> Iterator[Remote]:
        return (entry for entry in self.iterdir() if fnmatch.fnmatch(entry.name, pattern))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Nothing to do: a folder exists once it has an object."""

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        def read() -> bytes:
            with self.filesystem.open_input_file(self.key) as file:
                file.seek(start)
                return bytes(file.read(size))

        if self._is_gcs:
            # GCS pins a reading to one version of the object, which is gone if it is rewritten just then.
            for _ in range(_GCS_READ_ATTEMPTS):
                with suppress(FileNotFoundError):
                    return _with_retries(read)
                if not self.exists():
                    break
        return _with_retries(read)

    def write_bytes(self, content: bytes) -> None:
        def write() -> None:
            with self.filesystem.open_output_stream(self.key, compression=None) as file:
                file.write(content)

        _with_retries(write)

    def touch(self) -> None:
        self.write_bytes(b"")

    def upload(self, source: Path) -> None:
        """Upload a file or a flat folder. Manifests go last, since they say that the rest is there."""
        if source.is_dir():
            for inner in sorted(source.iterdir(), key=lambda inner: inner.suffix == ".json"):
                (self / inner.name).upload(inner)
            return
        _with_retries(pyarrow.fs.copy_files, str(source), self.key, destination_filesystem=self.filesystem)

    def remove(self) -> None:
        is_folder = self.is_dir()
        if is_folder and self._is_gcs:  # there pyarrow deletes only a folder that has a marker object
            for entry in self.iterdir():
                entry.remove()
            is_folder = self.is_dir()
        with suppress(FileNotFoundError):
            if is_folder:
                _with_retries(self.filesystem.delete_dir, self.key)
            elif self.exists():
                _with_retries(self.filesystem.delete_file, self.key)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """A local copy, which is gone once nothing maps it. Processes that ask together share one."""
        info = self._info()
        if not info.is_file:
            raise FileNotFoundError("there is no such object")
        version = f"{os.getuid()} {self.root} {self.below} {info.size} {info.mtime_ns}"
        shared = Path(tempfile.gettempdir(), f"distgrow-{hashlib.sha256(version.encode()).hexdigest()}")
        with open(os.open(shared, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as copy:
            if os.fstat(copy.fileno()).st_uid != os.getuid():
                raise PermissionError(f"{shared} belongs to another user")
            # The first to get the lock downloads. Those who have opened the file by then find it complete.
            fcntl.flock(copy, fcntl.LOCK_EX)
            try:
                if os.fstat(copy.fileno()).st_size != info.size:
                    _with_retries(self._download, copy)
            finally:
                shared.unlink(missing_ok=True)
                fcntl.flock(copy, fcntl.LOCK_UN)
            yield path_of(copy)

    def _download(self, target: BinaryIO) -> None:
        target.seek(0)
        with self.filesystem.open_input_stream(self.key, compression=None) as source:
            shutil.copyfileobj(source, target, _DOWNLOAD_BUFFER_BYTES)
        target.flush()
