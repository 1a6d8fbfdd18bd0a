"""A model's text, on its way to the server or to the server's standard error."""

import contextlib
import os
import select

_LONGEST = 16 << 10  # Characters of an error.
_PATIENCE = 1.0  # Seconds for which a line waits for room.

_is_read = True


def plain(given: object) -> str:
    """Valid Unicode, and no subclass. ``str`` would give the name of an enumeration's member."""
    if type(given) is str and given.isascii():
        return given
    text = given if isinstance(given, str) else str(given)
    return str.encode(text, errors="backslashreplace").decode()


def brief(text: str) -> str:
    half = _LONGEST // 2
    return plain(text if len(text) <= _LONGEST else f"{text[:half]}...{text[-half:]}")


def write_lines(text: str) -> None:
    """The text may quote a request, so it is escaped. It is dropped if nobody is reading."""
    global _is_read
    escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    data = memoryview(escaped.rstrip("\n").encode() + b"\n")
    with contextlib.suppress(OSError):
        while data and (_is_read := bool(select.select([], [2], [], _PATIENCE * _is_read)[1])):
            data = data[os.write(2, data[: select.PIPE_BUF]) :]
