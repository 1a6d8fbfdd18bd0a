"""Writing a command's output file."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from trt_async.errors import InvalidInput

_HEAD = 1024  # Bytes in which a file shows its kind.


@dataclass(frozen=True)
class Kind:
    """A kind of output, and how a file of that kind starts."""

    name: str
    opening: re.Pattern[bytes]


PAGE = Kind("report", re.compile(rb"\s*<!doctype html>.*<title>trt-async report", re.DOTALL))
TRACE = Kind("trace", re.compile(rb'\{"traceEvents":\['))
PLAN = Kind("plan", re.compile(rb"[a-z]trt.{0,12}\x00", re.DOTALL))


@contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """Only an earlier output of the same kind is replaced, and only once the new one is whole."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".trt-async-{os.getpid()}-{final.name[-100:]}")
    try:
        _check_replaceable(path, kind)
        with ExitStack() as afterwards:
            with draft.open("wb") as file:
                afterwards.callback(draft.unlink, missing_ok=True)
                yield file
            _check_replaceable(path, kind)  # A build is long enough for a file to appear.
            draft.replace(final)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from error


def _check_replaceable(path: Path, kind: Kind) -> None:
    """The content decides, since a file may have any number of names."""
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise InvalidInput(f"cannot write {path}: it is not a plain file")
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head and not kind.opening.match(head):
        raise InvalidInput(
            f"{path} is not an earlier {kind.name}, and would be overwritten. Give the "
            f"{kind.name} another name, or remove the file."
        )
