"""Adds up requests' times, as ``events.latency`` does, for many requests at once.

A request's times are microseconds, one for each cause and then one more. That last is *undivided*:
it is time on a lane that the log does not split. Together they are the request's latency.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from msgspec.structs import astuple

from trt_async.analysis.measures import Numbers
from trt_async.events import Dropped, Inferred, Parts
from trt_async.events.latency import CAUSES

QUEUE, LOOP, UNDIVIDED = CAUSES.index("queue"), CAUSES.index("loop"), len(CAUSES)
WIDTH = len(CAUSES) + 1

#: An execution, and how late each of its callers resumed. Its lists are of equal length.
Settled = tuple[Inferred, tuple[int, ...]]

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
    """The requests of some of one engine's executions. ``times`` has a row for each request."""

    def __init__(self, engine: str, settled: Sequence[Settled]) -> None:
        self.engine = engine
        self.events = events = [event for event, _ in settled]
        sizes = np.array([len(late) for _, late in settled])
        self._execution = np.repeat(np.arange(len(events)), sizes)  # For each row.
        self._first_row = np.cumsum(sizes) - sizes  # For each execution.
        self._late = _joined(late for _, late in settled)
        self.queued = _joined(event.queued_us for event in events)
        self.running = np.array([event.run_us for event in events], float)[self._execution]
        self.split = np.array([event.parts_us is not None for event in events])[self._execution]

        itemised = np.array([bool(event.before_us) for event in events])[self._execution]
        times = self.times = np.zeros((len(self._late), WIDTH))
        times[itemised, :UNDIVIDED] = _stacked(chain(*(event.before_us for event in events)))
        times[~itemised, QUEUE] = self.queued[~itemised]
        times[:, :UNDIVIDED] += _stacked(e.parts_us or _NOTHING for e in events)[self._execution]
        times[~self.split, UNDIVIDED] = self.running[~self.split]
        times[:, LOOP] += self._late
        self.totals: Numbers = times.sum(axis=1)

    def request(self, row: int) -> Request:
        execution = self._execution[row]
        index, late = int(row - self._first_row[execution]), int(self._late[row])
        return Request(self.engine, self.events[execution], index, self.times[row].tolist(), late)


def _joined(lists: Iterable[Iterable[int]]) -> Numbers:
    return np.fromiter(chain.from_iterable(lists), np.float64)


def _stacked(parts: Iterable[Parts]) -> Numbers:
    return _joined(map(astuple, parts)).reshape(-1, len(CAUSES))
