"""A run's recent past, which says what else was going on while a request was slow."""

from collections import deque
from collections.abc import Iterator
from statistics import median_low

from msgspec import Struct

from trt_async.analysis.times import Request
from trt_async.events import Delayed, Inferred, LoopStalled, Parts, Refused, Status

Interval = Delayed | LoopStalled | Refused


class Execution(Struct, gc=False):
    """What is worth remembering of an ``Inferred``, whose contexts and shapes can be large."""

    seq: int
    start: float
    end: float
    engine: str
    requests: int
    others: tuple[int, ...]
    rows: int
    priorities: tuple[int, ...]
    layout: int  # Executions of equal shapes have the same.
    parts: Parts | None


class History:
    """Times here are seconds on the wall clock. If that steps, they can mislead the evidence, but
    no duration is ever worked out from them."""

    def __init__(self, length: int) -> None:
        self._executions: deque[Execution] = deque(maxlen=length)
        self._events: deque[tuple[str, Interval | Inferred]] = deque(maxlen=length)

    def executed(self, engine: str, event: Inferred) -> None:
        parts, end = event.parts_us, event.timestamp
        self._executions.append(
            Execution(
                event.seq,
                end - event.run_us / 1e6,
                end,
                engine,
                len(event.requests),
                event.others,
                sum(event.rows),
                event.priorities,
                _layout(event),
                parts,
            )
        )
        if (parts and parts.compile) or event.status is Status.OUT_OF_MEMORY:
            self._events.append((engine, event))

    def happened(self, engine: str, event: Interval) -> None:
        self._events.append((engine, event))

    def forgot(self, time: float) -> bool:
        """Whether an execution that ended after this time may have been forgotten."""
        executions = self._executions
        return len(executions) == executions.maxlen and executions[0].end > time

    def executions(self, start: float, end: float) -> list[Execution]:
        return [other for other in self._executions if other.end > start and other.start < end]

    def events(self, start: float, end: float) -> Iterator[tuple[str, Interval | Inferred]]:
        """Stalls, delays, refusals, and executions that compiled or lacked memory, by engine."""
        for engine, event in self._events:
            if event.timestamp >= start and event.timestamp - length_us(event) / 1e6 <= end:
                yield engine, event

    def usual(self, request: Request, event: Inferred, cause: str) -> tuple[int, int]:
        """How many other executions had these shapes, and their median time for this cause."""
        layout = _layout(event)
        times = [
            getattr(other.parts, cause)
            for other in self._executions
            if other.layout == layout
            and other.engine == request.engine
            and other.parts
            and other.seq != event.seq
        ]
        return len(times), median_low(times or [0])


def length_us(event: Interval | Inferred) -> int:
    """Each of these events ends at its timestamp."""
    match event:
        case LoopStalled():
            return event.lag_us
        case Delayed():
            return event.delay_us
        case Inferred():
            return event.run_us
    return 0


def _layout(event: Inferred) -> int:
    return hash(tuple(event.shapes.values()))
