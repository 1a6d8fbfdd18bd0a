"""File locks that a forked child does not inherit.

An ``flock`` belongs to the open file, which a fork shares. A worker that outlived its parent would
keep the parent's locks, so a child closes its copy of every file that was opened here.
"""

import contextlib
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from weakref import WeakSet

_files: WeakSet[FileIO] = WeakSet()


def open_lockable(path: Path, flags: int = 0) -> FileIO:
    """Open for reading and writing. The file is created if need be, and never truncated."""
    file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o666), "r+")
    _files.add(file)
    return file


def lock(file: FileIO, *, wait: bool) -> None:
    import fcntl  # Not at the top: logs are also read on Windows.

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def unlock(file: FileIO) -> None:
    """Closing alone would not do while a child that was just forked still has its copy."""
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def locked(file: FileIO) -> Iterator[None]:
    with contextlib.suppress(OSError):  # Some file systems have no locks; appending still works.
        lock(file, wait=True)
    try:
        yield
    finally:
        unlock(file)


def close(file: FileIO) -> None:
    with contextlib.suppress(OSError):
        file.close()


def _close_inherited() -> None:
    for file in list(_files):
        close(file)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
