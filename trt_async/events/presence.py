"""Tells a run that was killed from one that is idle, which their logs cannot.

A run holds the lock of an empty hidden file beside its log, and removes the file once it has
written its end. The system drops the lock if the process dies. Unlike a process id, that means the
same in another container and after a reboot.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from trt_async.events import locks
from trt_async.events.reader import LogPath


class Presence:
    """A run does without it if the folder cannot be written, or has no locks."""

    def __init__(self, log: LogPath, run: str) -> None:
        self._path = _path_of(log, run)
        self._file: locks.LockableFile | None = None
        try:
            self._file = locks.LockableFile(self._path)
            self._file.lock(wait=False)
        except OSError:
            self.close(ended=True)

    def close(self, *, ended: bool) -> None:
        if ended:  # First, so that no reader finds it unlocked.
            with contextlib.suppress(OSError):
                self._path.unlink()
        if self._file:
            self._file.unlock()
            locks.close(self._file)


def has_stopped(log: LogPath, run: str) -> bool:
    """Whether the run is known to write no more. Its last lines may not have been read yet."""
    return locks.is_abandoned(_path_of(log, run))


def _path_of(log: LogPath, run: str) -> Path:
    """A log may give a run any id, so that is no part of the name."""
    digest = hashlib.sha256(run.encode(errors="replace")).hexdigest()[:16]
    return Path(os.path.realpath(log)).with_name(f".trt-async-{digest}.running")
