"""Tells whether the files under a folder have changed, without reading them."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def fingerprint(folder: Path, depth: int, *, hidden: bool) -> str:
    """Symbolic links are followed, and ``depth`` ends a circle of them.

    Names that begin with a dot count only with ``hidden``.
    """
    return hashlib.sha256(ascii(list(_stamps(folder, depth, hidden))).encode()).hexdigest()


def _stamps(folder: Path, depth: int, hidden: bool) -> Iterator[tuple[object, ...]]:
    """A file may go while this looks. The next fingerprint then differs, which is all it takes.

    The inode and the time of its change tell of a file that was replaced by one of the same size
    and date, as happens in images whose dates are all zero.
    """
    with suppress(OSError):
        for name in sorted(n for n in os.listdir(folder) if hidden or not n.startswith(".")):
            with suppress(OSError):
                found = (folder / name).stat()
                if not stat.S_ISDIR(found.st_mode):
                    times = (found.st_mtime_ns, found.st_ctime_ns)
                    yield depth, name, found.st_size, found.st_ino, times
                elif depth > 1:
                    yield depth, name
                    yield from _stamps(folder / name, depth - 1, hidden)
