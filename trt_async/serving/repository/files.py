"""Access to the files of a repository.

A name in a configuration cannot lead out of its folder. A symbolic link can, since only the
repository's owner can make one, and Kubernetes mounts every file of a ConfigMap as a link.
"""

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from trt_async.errors import InvalidModel

_DEEPEST = 4  # Enough for 1/model.onnx/weights/file. It also ends a circle of links.


def folders_in(folder: Path) -> list[str]:
    """The sorted names of the subfolders that are not hidden."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InvalidModel(f"cannot list {folder}: {error.strerror}") from error
    return sorted(n for n in names if not n.startswith(".") and os.path.isdir(folder / n))


def inside(folder: Path, name: str, field: str) -> Path:
    path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
    if not path.parts or path.anchor or ".." in path.parts or not name.isprintable():
        raise InvalidModel(f"{field} must name a file within {folder}, got {name!r}")
    return folder.joinpath(*path.parts)


def read_bytes(path: Path, most: int) -> bytes:
    """Up to ``most`` bytes from the start."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # To open a pipe would wait for ever.
            raise InvalidModel(f"{path} is not a file")
        with path.open("rb") as file:
            return file.read(min(most, status.st_size))
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path, limit: int) -> str:
    """Read text, accepting a byte order mark and turning every line ending into a line feed."""
    data = read_bytes(path, limit + 1)
    if len(data) > limit:
        raise InvalidModel(f"{path.name} is over {limit:,} bytes")
    if b"\0" in data:
        raise InvalidModel(f"{path.name} has zero bytes, as UTF-16 does. Save it as UTF-8.")
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidModel(f"line {line} of {path.name} is not UTF-8. Save it as UTF-8.") from None


def fingerprint(folder: Path) -> str:
    return hashlib.sha256(ascii(list(_stamps(folder, _DEEPEST))).encode()).hexdigest()


def _stamps(folder: Path, depth: int) -> Iterator[tuple[object, ...]]:
    """A file may go while this looks. The next fingerprint then differs, which is all it takes.

    The inode and the time of its change tell of a file that was replaced by one of the same size
    and date, as happens in images whose dates are all zero.
    """
    with suppress(OSError):
        for name in sorted(n for n in os.listdir(folder) if not n.startswith(".")):
            with suppress(OSError):
                found = (folder / name).stat()
                if not stat.S_ISDIR(found.st_mode):
                    times = (found.st_mtime_ns, found.st_ctime_ns)
                    yield depth, name, found.st_size, found.st_ino, times
                elif depth > 1:
                    yield depth, name
                    yield from _stamps(folder / name, depth - 1)
