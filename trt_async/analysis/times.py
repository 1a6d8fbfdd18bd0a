"""Adds up requests' times, as ``events.latency`` does, for many requests at once.

A request's times are microseconds, one for each cause and then one more. That last is *undivided*:
it is time on a lane that the log does not split. Together they are the request's latency.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import attrgetter, iconcat

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from trt_async.analysis.measures import Numbers
from trt_async.events import Dropped, Inferred, Parts
from trt_async.events.latency import CAUSES

QUEUE, LOOP, UNDIVIDED = CAUSES.index("queue"), CAUSES.index("loop"), len(CAUSES)
WIDTH = len(CAUSES) + 1

_NOTHING = Parts()


def main_cause(times: Sequence[float]) -> str | None:
    """None if there is no time at all, or if the largest part is the undivided one."""
    largest = max(range(WIDTH), key=times.__getitem__)
    return CAUSES[largest] if largest != UNDIVIDED and times[largest] else None


@dataclass(eq=False)
class Request:
    """One request, with the event that ended it and its place in that event's lists."""

    engine: str
    event: Inferred | Dropped
    index: int
    times: Sequence[float]
    late_us: int = 0
    evidence: list[str] | None = None  # None until it has been looked for.
    after_stall: bool = False  # Its queue was of the work that a stall of the loop had held back.
    after_audit: bool = False  # It spent most of its time waiting for audits.

    @property
    def id(self) -> int:
        event = self.event
        return event.request if isinstance(event, Dropped) else event.requests[self.index]

    @property
    def us(self) -> float:
        return sum(self.times)

    @property
    def rows(self) -> int | None:
        event = self.event
        return (event.rows or None) if isinstance(event, Dropped) else self._own(event.rows)

    @property
    def priority(self) -> int | None:
        if isinstance(self.event, Dropped):
            return self.event.priority if self.event.rows else None
        return self._own(self.event.priorities)

    @property
    def context(self) -> dict[str, object]:
        if isinstance(self.event, Dropped):
            return self.event.context
        return self.event.context[self.index] if self.index < len(self.event.context) else {}

    def _own(self, values: tuple[int, ...]) -> int | None:
        return values[self.index] if self.index < len(values) else None


def dropped(engine: str, event: Dropped) -> Request:
    return Request(engine, event, 0, (*astuple(event.parts_us or Parts(event.queued_us)), 0))


class Table:
    """The requests of some of one engine's executions, and how late each caller resumed.

    ``times`` has a row for each part of the time and a column for each request.
    """

    def __init__(self, engine: str, events: list[Inferred], lates: list[tuple[int, ...]]) -> None:
        self.engine = engine
        self.events = events
        self._sizes = sizes = np.array(list(map(len, lates)))
        self._ends = np.cumsum(sizes)
        self._late = _joined(lates)
        self.queued = _joined(map(attrgetter("queued_us"), events))
        self.running = _joined([[event.run_us for event in events]]).repeat(sizes)
        parts = [event.parts_us for event in events]
        self.split = all(parts)

        times = self.times = np.zeros((WIDTH, len(self._late)))
        times[:UNDIVIDED] = _stacked(each or _NOTHING for each in parts).repeat(sizes, axis=1)
        if not self.split:
            times[UNDIVIDED] = self.running * self._each([not each for each in parts])
        queued, before = self.queued, [event.before_us for event in events]
        if any(before):
            itemised = self._each(list(map(bool, before)))
            times[:UNDIVIDED, itemised] += _stacked(chain.from_iterable(before))
            queued = queued * ~itemised
        times[QUEUE] += queued
        times[LOOP] += self._late
        self.totals: Numbers = times.sum(axis=0)

    def request(self, column: int) -> Request:
        execution = np.searchsorted(self._ends, column, side="right")
        index = int(column - self._ends[execution] + self._sizes[execution])
        times, late = self.times[:, column].tolist(), int(self._late[column])
        return Request(self.engine, self.events[execution], index, times, late)

    def latest(self, request: int) -> Request:
        ids = [each for event in self.events for each in event.requests]
        return self.request(max(column for column, each in enumerate(ids) if each == request))

    def _each(self, by_execution: list[bool]) -> NDArray[np.bool_]:
        return np.repeat(by_execution, self._sizes)


def _joined(lists: Iterable[Sequence[int]]) -> Numbers:
    numbers: list[int] = reduce(iconcat, lists, [])
    return np.frombuffer(array("q", numbers), np.int64).astype(np.float64)


def _stacked(parts: Iterable[Parts]) -> Numbers:
    return _joined(map(astuple, parts)).reshape(-1, len(CAUSES)).T
