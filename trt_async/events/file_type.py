"""Tells a log, which may be appended to, from a file that appending would spoil."""

import codecs
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from io import FileIO

import msgspec

from trt_async.events.reader import CHUNK, OPENING

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Escape is text: it starts a colour.
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
# What structlog's console renderer writes, and then its key-value and logfmt renderers.
_RENDERED = re.compile(
    rb"([-\d:.,+TZ ]*)\[(debug|info|warning|error|exception|critical) *\] |(\w+=.* )?event=\S"
)


def is_log(file: FileIO) -> bool:
    """Whether a regular file is blank, holds an event, or is the application's own log."""
    with open(file.fileno(), "rb", closefd=False) as reader:
        reader.seek(0)
        lines = iter(partial(reader.readline, CHUNK), b"")
        first = next(filter(None, map(_trimmed, lines)), None)
        if first is None:
            return True
        first = first.lstrip(b"\0")  # A power cut can leave zeros where lines were.
        if _BINARY.search(first):  # Even if it holds events, as an archive of logs does.
            return False
        if first and (OPENING.startswith(first) or _is_structlogs(first)):
            return True
        if first and _is_written_elsewhere(file):
            return True
        return any(_is_event(line) for line in itertools.chain([first], lines) if b'"trt.' in line)


def _trimmed(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _is_event(line: bytes) -> bool:
    line = _trimmed(line)
    return line.startswith(OPENING) or (_event_name(line) or "").startswith("trt.")


def _is_structlogs(line: bytes) -> bool:
    return _event_name(line) is not None or bool(_RENDERED.match(_COLOUR.sub(b"", line)))


class _Named(msgspec.Struct):
    event: str


def _event_name(line: bytes) -> str | None:
    try:
        return msgspec.json.decode(line, type=_Named).event
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _is_written_elsewhere(file: FileIO) -> bool:
    """A log handler or a redirected standard output may write in any format."""
    status = os.fstat(file.fileno())
    for other in _writing_descriptors() - {file.fileno()}:
        with contextlib.suppress(OSError):  # It has been closed since the listing.
            if os.path.samestat(os.fstat(other), status):
                return True
    return False


def _writing_descriptors() -> set[int]:
    try:
        import fcntl

        names = os.listdir("/dev/fd")
    except (ImportError, OSError):  # Windows cannot list them.
        return {1, 2, *_handlers_descriptors()}
    found = set()
    for descriptor in map(int, names):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                found.add(descriptor)
    return found


def _handlers_descriptors() -> Iterator[int]:
    for logger in [logging.root, *logging.root.manager.loggerDict.copy().values()]:
        for handler in getattr(logger, "handlers", ()):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It has no open file.
                yield handler.stream.fileno()
