"""A folder of entries, each a file that is named after its key.

- An entry is a line of JSON and then its data. The line has the key and the data's checksum, so a
  file that is damaged, cut short or renamed is never used.
- It is written under another name and then renamed, so nobody sees half of one.
- A plan is code, so an entry is used only if nobody else could have written it.
- A file is deleted only if its name is one that this module could have made.
"""

import contextlib
import hashlib
import mmap
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import msgspec
import platformdirs

from trt_async._sizes import parse_size
from trt_async.errors import Closed, InvalidInput

LIMIT = 10 << 30  # Bytes, unless TRT_ASYNC_CACHE_BYTES says otherwise.

_ABANDONED = 3600  # Seconds after which nobody can still be writing a file.
_HEARTBEAT = 1.0  # Seconds between the signs of life of a process that holds an entry's lock.
_PATIENCE = 10.0  # Seconds without one, after which the others stop waiting for it.
_LONGEST_HEADER = 1 << 14
_NAME = re.compile(
    r"[0-9a-f]{64}\.(?P<kind>plan|kernels|timings|checks|ranges)"
    r"(?P<rest>\.lock|\.alive|\.\w+\.part)?"
)


class Damaged(Exception):
    """An entry exists, and must not be used."""


class Untrusted(PermissionError):
    """Somebody else could have written to the folder or the entry."""


class _Header(msgspec.Struct):
    name: str
    label: str
    sha256: str


class Listed(NamedTuple):
    kind: str
    label: str
    size: int
    used: float


def default_folder() -> Path | None:
    """Return None for a user who has no home folder, as in some containers."""
    if chosen := os.environ.get("TRT_ASYNC_CACHE"):
        return Path(chosen)
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("trt-async", appauthor=False)).is_absolute():
            return folder
    return None


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("TRT_ASYNC_CACHE_BYTES") or str(LIMIT))
    except InvalidInput as error:
        raise InvalidInput(f"TRT_ASYNC_CACHE_BYTES: {error}") from None


class Store:
    """Any number of threads and processes may use one store. Its methods raise ``OSError``."""

    def __init__(self, folder: Path, limit: int = LIMIT) -> None:
        # We control the permissions of this subfolder, but not those of the folder that was given.
        self.folder = folder.absolute() / "entries"
        self.limit = limit

    def check_private(self) -> None:
        _check_private(self.folder.stat(), self.folder)

    def read(self, name: str) -> mmap.mmap | None:
        """The data, in anonymous memory which, unlike ``bytes``, is freed without the GIL."""
        try:
            self.check_private()
            file = (self.folder / name).open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return None
        with file:
            status = os.fstat(file.fileno())
            _check_private(status, self.folder / name)
            header = _header(file)
            data = mmap.mmap(-1, max(status.st_size - file.tell(), 1))
            file.readinto(data)
        if header is None or (header.name, header.sha256) != (name, _sha256(data)):
            raise Damaged("its checksum is wrong")
        with contextlib.suppress(OSError):  # A cache that is read-only still serves.
            os.utime(self.folder / name)
        return data

    def write(self, name: str, label: str, data: Any) -> None:
        header = msgspec.json.encode(_Header(name, label[:1000], _sha256(data))) + b"\n"
        size = len(header) + memoryview(data).nbytes
        if size > self.limit:
            raise OSError(f"its {size:,} bytes are more than the cache's limit")
        self._make_folder()
        self._trim(self.limit - size, replacing=name)
        descriptor, part = tempfile.mkstemp(".part", f"{name}.", self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(header)
                file.write(data)
            os.replace(part, self.folder / name)
        finally:
            Path(part).unlink(missing_ok=True)
        self._trim(self.limit)  # Others may have written meanwhile.

    @contextlib.contextmanager
    def locked(self, name: str, cancelled: Callable[[], bool]) -> Iterator[bool]:
        """Keep others from making the same entry. This only saves time, so it ignores failures.

        A build may take any time, so the wait has no limit while the holder shows signs of life.
        It gives True if the wait was given up, as when the holder has been suspended.
        """
        with contextlib.ExitStack() as held:
            gave_up = False
            with contextlib.suppress(OSError, NotImplementedError):
                self._make_folder()
                lock = filelock.FileLock(self.folder / f"{name}.lock", mode=0o600)
                # It is not the lock's own file, because each try at the lock may touch that.
                alive = self.folder / f"{name}.alive"
                if _acquire(lock, alive, cancelled):
                    held.callback(lock.release)
                    held.enter_context(_beating(alive))
                else:
                    gave_up = True
            yield gave_up

    def entries(self) -> list[Listed]:
        """The most recently used comes first."""
        found = []
        for path, match, status in reversed(self._files()):
            if not match["rest"]:
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    label = header.label if (header := _header(file)) else "(damaged)"
                    found.append(Listed(match["kind"], label, status.st_size, status.st_mtime))
        return found

    def clear(self) -> None:
        for path, _, _ in self._files():
            path.unlink(missing_ok=True)

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        self.check_private()

    def _files(self) -> list[tuple[Path, re.Match[str], os.stat_result]]:
        """The least recently used comes first."""
        files = []
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if match := _NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    files.append((path, match, path.lstat()))
        return sorted(files, key=lambda file: file[2].st_mtime_ns)

    def _trim(self, room: int, replacing: str = "") -> None:
        files = [file for file in self._files() if file[0].name != replacing]
        total = sum(status.st_size for _, _, status in files)
        for path, match, status in files:
            abandoned = match["rest"] and status.st_mtime < time.time() - _ABANDONED
            if abandoned or (total > room and status.st_size):
                path.unlink(missing_ok=True)
                total -= status.st_size


def _header(file: BinaryIO) -> _Header | None:
    try:
        return msgspec.json.decode(file.readline(_LONGEST_HEADER), type=_Header)
    except (ValueError, RecursionError):
        return None


def _sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _check_private(status: os.stat_result, path: Path) -> None:
    if not hasattr(os, "geteuid"):  # Windows keeps a user's cache private by its access lists.
        return
    if status.st_uid not in (os.geteuid(), 0):
        raise Untrusted(f"{path} belongs to another user, number {status.st_uid}")
    if status.st_mode & 0o022:
        raise Untrusted(f"others can write to {path}, whose mode is {status.st_mode & 0o777:o}")


def _acquire(lock: filelock.BaseFileLock, alive: Path, cancelled: Callable[[], bool]) -> bool:
    """The holder may be on another machine, so its file's times are only watched for a change."""
    last_beat, deadline = None, time.monotonic() + _PATIENCE
    while not cancelled():
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0.1)
            return True
        with contextlib.suppress(FileNotFoundError):
            if (beat := alive.stat().st_mtime_ns) != last_beat:
                last_beat, deadline = beat, time.monotonic() + _PATIENCE
        if time.monotonic() > deadline:
            return False
    raise Closed("the load was cancelled")


@contextlib.contextmanager
def _beating(alive: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_HEARTBEAT):
                alive.touch(0o600)
            alive.unlink()

    thread = threading.Thread(target=beat, name="trt-async cache lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
