"""A run's recent past, which says what else was going on while a request was slow.

Times here are seconds on the wall clock. If that steps, it can mislead the evidence, but no
duration is ever worked out from it.
"""

from collections import deque
from typing import NamedTuple

import msgspec

from trt_async.events import Audited, Delayed, Inferred, LoopStalled, Refused

Slowdown = Audited | Delayed | LoopStalled | Refused

#: Some consecutive executions, by the name of their engine.
Page = dict[str, list[Inferred]]

_MAX_SLOWDOWNS = 10_000
_decoder = msgspec.json.Decoder(Page)


class _Packed(NamedTuple):
    """A page as bytes. As many small objects it would push the reader out of the CPU's caches."""

    start: float
    end: float
    data: bytes


class History:
    def __init__(self, pages: int) -> None:
        self.shared_lanes = False  # Engines wait for each other's executions.
        self._pages: deque[_Packed] = deque(maxlen=pages)
        self._unpacked: dict[_Packed, Page] = {}  # Slow requests tend to come together.
        self._slowdowns: deque[tuple[str, Slowdown]] = deque(maxlen=_MAX_SLOWDOWNS)

    def add(self, page: Page) -> None:
        self._unpacked.clear()
        if ends := [events[n].timestamp for events in page.values() for n in (0, -1)]:
            self._pages.append(_Packed(min(ends), max(ends), msgspec.json.encode(page)))

    def note(self, engine: str, event: Slowdown) -> None:
        self._slowdowns.append((engine, event))

    def clear(self) -> None:
        for kept in (self._pages, self._unpacked, self._slowdowns):
            kept.clear()

    def forgot(self, time: float) -> bool:
        """Whether an execution that ended after this time may have been forgotten."""
        return len(self._pages) == self._pages.maxlen and self._pages[0].start > time

    def around(self, start: float, end: float) -> list[Page]:
        """The pages that cover this time, and the one before them."""
        earlier = [page for page in self._pages if page.end < start]
        during = [page for page in self._pages if page.end >= start and page.start <= end]
        return [self._unpack(page) for page in (*earlier[-1:], *during)]

    def slowdowns(self, start: float, end: float) -> list[tuple[str, Slowdown]]:
        return [
            (engine, event)
            for engine, event in self._slowdowns
            if event.timestamp >= start and event.timestamp - _length_us(event) / 1e6 <= end
        ]

    def _unpack(self, page: _Packed) -> Page:
        if page not in self._unpacked:
            self._unpacked[page] = _decoder.decode(page.data)
        return self._unpacked[page]


def _length_us(event: Slowdown) -> int:
    """Each of these events ends at its timestamp."""
    match event:
        case LoopStalled():
            return event.lag_us
        case Audited():
            return event.audit_us
        case Delayed():
            return event.delay_us
    return 0
