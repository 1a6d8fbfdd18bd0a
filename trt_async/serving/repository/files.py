"""Access to the files of a repository.

A name in a configuration cannot lead out of its folder. A symbolic link can, since only the
repository's owner can make one, and Kubernetes mounts every file of a ConfigMap as a link.
"""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from trt_async.errors import InvalidModel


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


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # To open a pipe would wait for ever.
            raise InvalidModel(f"{path} is not a file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}") from error


def read_bytes(path: Path, most: int) -> bytes:
    """Up to ``most`` bytes from the start."""
    with opened(path) as file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))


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
