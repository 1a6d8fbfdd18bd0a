"""Locks on open files, which a forked child does not inherit.

An ``flock`` belongs to the open file, which a fork shares. A worker that outlived its parent would
keep the parent's locks, so a child closes its copy of every file that was opened here.

Windows has no ``flock``, and its own locks shut readers out. There the lock is on a hidden file
beside the real one.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from weakref import WeakSet

_BINARY = getattr(os, "O_BINARY", 0)
_PATIENCE = 5.0  # Seconds. A lock file that cannot be opened looks like one that is held.


class LockableFile(FileIO):
    """Open for reading and writing. The file is created if need be, and never truncated."""

    def __init__(self, path: Path, flags: int = 0) -> None:
        super().__init__(os.open(path, os.O_RDWR | os.O_CREAT | _BINARY | flags, 0o666), "r+")
        self._path = path
        self._held = contextlib.ExitStack()
        _files.add(self)

    def lock(self, *, wait: bool) -> None:
        """Raise ``BlockingIOError`` if somebody else has it."""
        try:
            import fcntl
        except ImportError:
            self._lock_beside(wait)
        else:
            fcntl.flock(self, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            self._held.callback(fcntl.flock, self, fcntl.LOCK_UN)

    def _lock_beside(self, wait: bool) -> None:
        import filelock

        if not self._path.is_file():  # A device has no folder to keep a lock in.
            return
        real = self._path.resolve()
        lock = filelock.FileLock(real.with_name(f".{real.name}.held"), thread_local=False)
        try:
            lock.acquire(_PATIENCE if wait else 0, poll_interval=0.002)
        except filelock.Timeout as error:
            raise BlockingIOError(errno.EAGAIN, "the file is locked") from error
        self._held.callback(lock.release)

    def unlock(self) -> None:
        """Closing alone would not do while a child that was just forked still has its copy."""
        with contextlib.suppress(OSError):
            self._held.close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.suppress(OSError):  # Some file systems have none; appending still works.
            self.lock(wait=True)
        try:
            yield
        finally:
            self.unlock()


class StandardOutput(LockableFile):
    """A copy of the descriptor. To open ``/dev/stdout`` fails for a socket, as under systemd, and
    for another user's pipe, as in a container."""

    # Every copy shares one open file, so ``flock`` would not keep two of our logs apart.
    _writing = threading.Lock()

    def __init__(self) -> None:
        FileIO.__init__(self, os.dup(1), "w")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._writing:
            yield


_files: WeakSet[LockableFile] = WeakSet()


def is_abandoned(path: Path) -> bool:
    """Whether there is such a file, and nobody holds its lock. It needs no right to write."""
    try:
        import fcntl

        with FileIO(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def close(file: FileIO) -> None:
    with contextlib.suppress(OSError):
        file.close()


def _close_inherited() -> None:
    for file in list(_files):
        close(file)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
