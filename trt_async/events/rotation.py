"""The numbered files that a rotating log leaves behind, and which of them it may delete.

A name proves nothing, since people and logrotate number their copies too. So the lock file lists
the number and a digest of the first line of each file that rotation began, and a file is deleted
only if it matches both. The digest survives gzip, and the list survives a restart.
"""

import contextlib
import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trt_async.errors import InvalidInput, InvalidLog, InvalidType
from trt_async.events import locks
from trt_async.events.reader import CHUNK, GZIP, rotated

_CURRENT = 0  # The number under which the file that is being written is listed.


@dataclass(frozen=True)
class Rotating:
    """A log that moves to ``path.1``, ``path.2``, … each time it passes ``max_bytes``.

    With ``total_bytes``, the oldest of those files are deleted to keep the whole under it.
    """

    path: str | os.PathLike[str]
    max_bytes: int
    total_bytes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_bytes, int) or not isinstance(self.total_bytes, int | None):
            raise InvalidType("max_bytes and total_bytes are whole numbers of bytes")
        if self.max_bytes <= 0:
            raise InvalidInput(f"max_bytes must be positive, got {self.max_bytes}")
        if self.total_bytes is not None and self.total_bytes < 2 * self.max_bytes:
            raise InvalidInput("total_bytes must be at least twice max_bytes")


class Archive:
    """Holds the log's lock file, and so the sole right to rotate it, until it is closed."""

    def __init__(self, path: Path, total_bytes: int | None) -> None:
        self._path = path
        self._total = total_bytes
        self._room = 0  # What the current file may grow to before the total needs another look.
        with contextlib.ExitStack() as undo:
            try:
                self._lock = locks.LockableFile(path.with_name(f".{path.name}.lock"))
                undo.callback(locks.close, self._lock)
                self._lock.lock(wait=False)
                listed = self._lock.readline()
            except BlockingIOError as error:
                raise InvalidLog(
                    f"{path} is in use. A rotating log belongs to one process: put {{pid}} in "
                    "its name."
                ) from error
            except OSError as error:
                raise InvalidLog(f"cannot lock {path} for rotation: {error.strerror}") from error
            undo.pop_all()
        self._digests: dict[int, str] = {}
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # Then none is deleted.
            self._digests = msgspec.json.decode(listed, type=dict[int, str])

    def adopt(self) -> None:
        """List the current file, whose first line this process has just written."""
        if digest := _digest(self._path):
            self._digests[_CURRENT] = digest
            self._save()

    def retire(self) -> None:
        """Rename the current file to a number that no file has."""
        number = max([_CURRENT, *rotated(self._path), *self._digests]) + 1
        while any(map(os.path.lexists, self._names(number))):
            number += 1
        self._path.rename(self._names(number)[0])
        self._room = 0
        if digest := self._digests.pop(_CURRENT, None):
            self._digests[number] = digest
            self._save()

    def make_room(self, size: int) -> None:
        """Delete the oldest files, until the current one can reach ``size`` within the total."""
        if self._total is None or size <= self._room:
            return
        left = self._room = self._total
        for number in sorted(self._digests.keys() - {_CURRENT}, reverse=True):
            for piece in self._names(number):
                with contextlib.suppress(OSError):
                    if _digest(piece) != self._digests[number]:
                        continue
                    left -= piece.stat().st_size
                    if left < size:
                        piece.unlink()
                    else:
                        self._room = left

    def close(self) -> None:
        self._lock.unlock()
        locks.close(self._lock)

    def _names(self, number: int) -> tuple[Path, Path]:
        return Path(f"{self._path}.{number}"), Path(f"{self._path}.{number}.gz")

    def _save(self) -> None:
        self._digests = {
            number: digest
            for number, digest in self._digests.items()
            if number == _CURRENT or any(map(os.path.lexists, self._names(number)))
        }
        line = msgspec.json.encode(self._digests) + b"\n"
        # In place, since a new file would not be the locked one. The next save retries a failure.
        with contextlib.suppress(OSError):
            self._lock.seek(0)
            self._lock.write(line)
            self._lock.truncate(len(line))


def _digest(path: Path) -> str | None:
    """A first line has its run's id and its place in the run, so no two files share one."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if path.is_file():
            with open(path, "rb") as raw:
                zipped = raw.peek(len(GZIP)).startswith(GZIP)
                line = gzip.GzipFile(fileobj=raw).readline(CHUNK) if zipped else raw.readline(CHUNK)
            return hashlib.sha256(line).hexdigest()[:16]
    return None
