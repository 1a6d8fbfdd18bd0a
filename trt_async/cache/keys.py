"""Digests of all that an entry depends on."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path

import numpy as np

#: Our own code that decides what is in an entry.
_SOURCES = ("backends", "cache", "checks", "models", "sequences", "tensors")


class Unkeyable(Exception):
    """An option, such as a function or an iterator, has no stable value to put in a key."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(_plain(parts)).encode()).hexdigest()


def _plain(value: object) -> object:
    match value:
        case None | str() | Number() | np.generic():
            return repr(value)
        case np.ndarray() if not value.dtype.hasobject:
            content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return str(value.dtype), value.shape, content.hexdigest()
        case Mapping():
            return "mapping", [(_plain(key), _plain(item)) for key, item in value.items()]
        case Sequence():
            return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not callable(value):
        return _plain(vars(value))
    raise Unkeyable


def file_digest(path: Path) -> str:
    """This reads the content, because a changed file may keep its size and date."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def source_digest() -> str:
    package = Path(__file__).parent.parent
    files = (path for folder in _SOURCES for path in sorted((package / folder).rglob("*.py")))
    return digest([file_digest(path) for path in files])
