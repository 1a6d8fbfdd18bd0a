"""The file behind a log. Every call here may block, and one thread at a time may make them."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from trt_async.errors import InvalidLog, InvalidType
from trt_async.events import locks
from trt_async.events.file_type import is_log
from trt_async.events.presence import Presence
from trt_async.events.rotation import Archive, Rotating

LogTarget = str | os.PathLike[str] | Rotating

STANDARD_OUTPUT = "-"  # As the name of a log.

_SHARING_VIOLATION = 32  # Windows renames no file that is open.


class LogFile:
    """Appends whole lines to the file that has the log's name, which other processes may share."""

    def __init__(self, target: LogTarget) -> None:
        path = target.path if isinstance(target, Rotating) else target
        if not isinstance(path, str | os.PathLike):
            raise InvalidType(f"the log is a path, got {type(path).__name__}")
        self.path = Path(os.fspath(path).replace("{pid}", str(os.getpid()))).absolute()
        self._is_standard_output = os.fspath(path) == STANDARD_OUTPUT
        if self._is_standard_output:
            self.path = Path(STANDARD_OUTPUT)
        self.rotation: Rotating | None = None
        self.displaced = False  # Somebody has renamed, deleted or emptied a rotating log's file.
        self._archive: Archive | None = None
        self._begun_here = False
        self._presence: Presence | None = None
        with contextlib.ExitStack() as undo:
            try:
                self._file = self._open()
                undo.callback(locks.close, self._file)
                self.size = self._size_on_disk()
                self._is_stream = self._is_standard_output or _is_stream(self.path, self._status())
            except OSError as error:
                raise unwritable(self.path, error.strerror) from error
            if isinstance(target, Rotating) and not self._is_stream:
                self.path = self.path.resolve()  # To rename a link would free no space.
                self.rotation, self._archive = target, Archive(self.path, target.total_bytes)
            undo.pop_all()

    def announce(self, run: str) -> None:
        """Let readers tell whether the run is still alive. Windows has no such locks."""
        if not self._is_stream and os.name == "posix":
            self._presence = Presence(self.path, run)

    def append(self, data: bytes) -> None:
        self.follow()
        if self._file.closed:
            raise OSError(errno.EBADF, "it could not be opened again after a rotation")
        with self._file.locked():  # From the look at the last byte to a short write's end.
            descriptor, size = self._file.fileno(), self._size_on_disk()
            if self._archive:
                self._archive.make_room(size + len(data) + 1)
            self._begun_here |= not size
            if size and self._byte_at(size - 1) != b"\n":
                data = b"\n" + data  # End a torn line, ours or a killed writer's.
            self.size = size
            unwritten = memoryview(data)
            try:
                while unwritten := unwritten[os.write(descriptor, unwritten) :]:
                    pass
            except OSError as error:
                raise Unwritten(error, bytes(unwritten).lstrip(b"\n").count(b"\n")) from error
            self.size += len(data)
        if self._archive and self._begun_here and data:
            self._archive.adopt()
            self._begun_here = False

    def follow(self) -> None:
        """Go to the file that has the name now, if it is another."""
        if self._is_stream:
            return
        with contextlib.suppress(OSError, InvalidLog):  # Then the old file is better than none.
            if self._file.closed:
                self._reopen()
            status, moved = self._status(), self._has_moved()
            if self._archive and (moved or status.st_size < self.size):
                self.displaced = True
                if status.st_nlink:  # It serves until there is a checkpoint to start the next.
                    return
            if moved:
                self._reopen()

    def rotate(self) -> None:
        # If any of this fails, the run goes on whole in the file that it has.
        with contextlib.suppress(OSError, InvalidLog):
            is_ours = not self._file.closed and not self._has_moved()
            if self._archive and is_ours and self._status().st_size:
                self._retire(self._archive)
            self._reopen()
            self.displaced = False

    def close(self, *, cut_short: bool = False) -> None:
        """A run that is ``cut_short`` has lines in the log, but lacks its last."""
        locks.close(self._file)
        if self._presence:
            self._presence.close(ended=not cut_short)
        if self._archive:
            self._archive.close()

    def _status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def _size_on_disk(self) -> int:
        if self._is_standard_output:  # Even if it is a file, it is not open for reading.
            return 0
        status = self._status()  # On macOS, a pipe's size is that of what waits in it.
        return status.st_size if stat.S_ISREG(status.st_mode) else 0

    def _byte_at(self, offset: int) -> bytes:
        self._file.seek(offset)  # Writes go to the end regardless.
        return self._file.read(1)

    def _retire(self, archive: Archive) -> None:
        try:
            archive.retire()
        except PermissionError as error:
            if getattr(error, "winerror", None) != _SHARING_VIOLATION:
                raise
            locks.close(self._file)  # Should this fail too, the next write opens the file again.
            archive.retire()

    def _has_moved(self) -> bool:
        try:
            return not os.path.samestat(self.path.stat(), self._status())
        except FileNotFoundError:
            return True

    def _reopen(self) -> None:
        old, self._file = self._file, self._open()
        locks.close(old)
        self.size, self._begun_here = 0, False

    def _open(self) -> locks.LockableFile:
        if self._is_standard_output:
            return locks.StandardOutput()
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(locks.LockableFile(self.path, os.O_APPEND))
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not is_log(file):
                raise InvalidLog(
                    f"{self.path} is not an uncompressed log, and events would spoil it. Give the "
                    "log another name, or remove the file."
                )
            undo.pop_all()
        return file


class Unwritten(OSError):
    """A write failed with this many lines to go."""

    def __init__(self, cause: OSError, lines: int) -> None:
        super().__init__(cause.errno, cause.strerror)
        self.lines = lines


def unwritable(path: Path, reason: str | None) -> InvalidLog:
    return InvalidLog(f"cannot write the log {path}: {reason}")


def check_writable(target: LogTarget) -> None:
    """Raise ``InvalidLog`` now, for a run that will begin later."""
    with contextlib.closing(LogFile(target)) as file:
        try:
            # Only a write finds a full disk. Readers skip a blank line, and a new file is spared
            # it, since that has no older run which could be taken for this one.
            file.append(b"\n" if file.size else b"")
        except OSError as error:
            raise unwritable(file.path, error.strerror) from error


def _is_stream(path: Path, status: os.stat_result) -> bool:
    """A device, a pipe, or a file reached as ``/dev/stdout`` is not the log's to rename."""
    if not stat.S_ISREG(status.st_mode):
        return True
    for standard in (1, 2):
        with contextlib.suppress(OSError):  # It is closed.
            if path.is_symlink() and os.path.samestat(status, os.fstat(standard)):
                return True
    return False
