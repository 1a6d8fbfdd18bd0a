"""What the owners of one run share: a way to emit, and the ids that stand in for handles."""

import itertools
import re
from collections.abc import Callable, Iterator

from trt_async.events import Event, Line

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{9,}")
_LONGEST_TEXT = 4096


def scrub(text: str) -> str:
    """Make foreign text fit for an event or an error: valid UTF-8, short, and with no address."""
    return _ADDRESS.sub("<address>", text[:_LONGEST_TEXT]).encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    try:
        return scrub(f"{type(error).__name__}: {error}")
    except Exception:  # Its own __str__ raised, and this may be the last guard before TensorRT.
        return type(error).__name__


class Journal:
    """``emit`` must be safe to call from any thread, and from inside itself.

    So are the methods here, with no lock: ``next`` on a counter and ``dict.setdefault`` are
    each atomic.
    """

    def __init__(self, emit: Callable[[Event], None], line: Line) -> None:
        self.emit = emit
        self.line = line
        self._counters: dict[str, Iterator[int]] = {}
        self._streams = {0: 0}

    def counter(self, kind: str) -> Iterator[int]:
        return self._counters.setdefault(kind, itertools.count(1))

    def number_from(self, kind: str, first: int) -> None:
        self._counters[kind] = itertools.count(first)

    def new_id(self, kind: str) -> int:
        return next(self.counter(kind))

    def stream_id(self, handle: int) -> int:
        known = self._streams.get(handle)
        return self._streams.setdefault(handle, self.new_id("stream")) if known is None else known
