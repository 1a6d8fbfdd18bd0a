"""The growth gate: does memory, by origin, keep rising with the number of inferences?

Outputs that were handed to the caller are judged apart from the rest. They are hoarded only if
their number keeps rising and the caller never lets them go, which is known only at the close.
The slots of sequences are bounded and do not count. The ledger finds one that outlives its engine.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from trt_async.events import (
    SLOT_ORIGIN,
    Allocated,
    GraphCaptured,
    Held,
    Inferred,
    LaneOpened,
    MemorySampled,
    Released,
    Returned,
    RunEnded,
)
from trt_async.gates.ledger import Ledger
from trt_async.gates.results import Finding, Result, Verdict, format_bytes
from trt_async.gates.run import MAX_FINDINGS, Handlers, Run

MIN_INFERENCES = 40
_WINDOWS = 4
_MOST_POINTS = 256
_FEW_POINTS = 6  # In a window. With fewer, chance alone can make the floors of noise rise.
_CACHES = ("lane", "graph")  # The phases in which the harness fills its bounded caches.
_UNATTRIBUTED = "device memory outside the allocator"


class Series:
    """Bytes by origin against inferences, thinned out as it grows so that its size is bounded."""

    def __init__(self, start: int = 0) -> None:
        self.due = self._start = start
        self._stride = 1
        self._points: list[tuple[int, dict[str, int]]] = []

    def add(self, inferences: int, sizes: dict[str, int]) -> None:
        self._points.append((inferences, sizes))
        if len(self._points) > _MOST_POINTS:
            del self._points[1::2]
            self._stride = math.ceil((inferences - self._start) / len(self._points))
        self.due = inferences + self._stride

    def windows(self) -> list[list[tuple[int, dict[str, int]]]]:
        """The second half in equal parts, the first being warm-up. Empty if it is too short."""
        if not self._points or self._points[-1][0] - self._start < MIN_INFERENCES:
            return []
        middle = (self._start + self._points[-1][0]) / 2
        late = [point for point in self._points if point[0] >= middle]
        if len(late) < 2 * _WINDOWS:
            return []
        edges = [len(late) * k // _WINDOWS for k in range(_WINDOWS + 1)]
        return [late[start:end] for start, end in pairwise(edges)]

    def rising(self) -> Iterator[tuple[str, float, int]]:
        """Each origin that grows, its bytes for each inference, and its latest size."""
        windows = self.windows()
        for origin, latest in windows[-1][-1][1].items() if windows else ():
            values = [[sizes.get(origin, 0) for _, sizes in window] for window in windows]
            if rate := _steady_rate([window[0][0] for window in windows], values):
                yield origin, rate, latest


def _steady_rate(starts: list[int], windows: list[list[int]]) -> float:
    """Bytes for each inference, or 0 for anything but steady growth."""
    floors, peaks = [min(window) for window in windows], [max(window) for window in windows]
    steps = pairwise(zip(starts, floors, strict=True))
    rates = [(high - low) / (end - start) for (start, low), (end, high) in steps]
    falls = any(after < before for before, after in pairwise(chain(*windows)))
    steady = (
        min(rates) > 0  # A one-off cost rises once.
        and all(floors[k + 2] > peaks[k] for k in range(_WINDOWS - 2))  # Noise keeps its range.
        and not (falls and len(windows[0]) < _FEW_POINTS)
        and peaks[-1] > peaks[-2]  # A cache that has filled is flat at the end,
        and rates[-1] > 0.4 * rates[0]  # and one that is nearly full slows down.
    )
    return (floors[-1] - floors[0]) / (starts[-1] - starts[0]) if steady else 0


class _Output(NamedTuple):
    origin: str
    size: int
    since: int  # The inferences there had been when it was handed over.


class Outputs:
    """What the caller holds."""

    def __init__(self) -> None:
        self._held: dict[int, _Output] = {}  # By allocation, oldest first.
        self._counts: Counter[str] = Counter()
        self._series = Series()  # Of counts, not bytes: a decoder's few tensors grow in size.

    def add(self, allocation: int, output: _Output) -> None:
        if allocation not in self._held:
            self._held[allocation] = output
            self._counts[output.origin] += 1

    def discard(self, allocation: int) -> None:
        if output := self._held.pop(allocation, None):
            self._counts[output.origin] -= 1
            if not self._counts[output.origin]:
                del self._counts[output.origin]

    def sample(self, inferences: int) -> None:
        self._series.add(inferences, dict(self._counts))

    def hoarded(self) -> Iterator[tuple[str, float, int]]:
        """As ``Series.rising``, but an output that has been let go counts for nothing."""
        windows = [[at for at, _ in window] for window in self._series.windows()]
        for origin, _, _ in self._series.rising():
            kept = [output for output in self._held.values() if output.origin == origin]
            since = [output.since for output in kept]
            totals = [0, *accumulate(output.size for output in kept)]
            sizes = [[totals[bisect_left(since, at)] for at in window] for window in windows]
            if rate := _steady_rate([window[0] for window in windows], sizes):
                yield origin, rate, totals[-1]


class GrowthGate:
    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run = run
        self._ledger = ledger
        self._inferences = 0
        self._sizes: dict[str, int] = {}
        self._counted: dict[int, tuple[str, int]] = {}  # Origin and size, by allocation.
        self._first: dict[str, int] = {}  # The seq of each origin's first event.
        self._by_origin = Series()
        self._outside = Series()
        self._outputs = Outputs()
        self._end = 0  # The seq of the run's last event.

    def handlers(self) -> Handlers:
        return {
            Allocated: self._allocated,
            Held: self._held,
            Returned: lambda event: self._outputs.discard(event.allocation),
            Released: self._released,
            Inferred: self._inferred,
            MemorySampled: self._sampled,
            LaneOpened: self._warming,
            GraphCaptured: self._warming,
            RunEnded: self._ended,
        }

    def result(self) -> Result:
        series = {"ledger-growth": self._by_origin, "unattributed-growth": self._outside}
        unseen = [check for check in series if not series[check].windows()]
        findings = [
            self._finding(check, *growth) for check in series for growth in series[check].rising()
        ]
        findings += [self._hoarding(*growth) for growth in self._outputs.hoarded()]
        few = f"{MIN_INFERENCES} inferences"
        if self._inferences >= MIN_INFERENCES:
            few = f"{4 * _WINDOWS} executions"
        return self._run.conclude(
            "growth",
            findings[:MAX_FINDINGS],
            unseen=unseen,
            notes=[f"too short to judge: fewer than {few}"] if "ledger-growth" in unseen else [],
        )

    def _finding(self, check: str, origin: str, rate: float, latest: int) -> Finding:
        message = (
            f"{origin} grows by {format_bytes(rate)} for each inference, "
            f"and has reached {format_bytes(latest)}"
        )
        return self._run.finding("growth", check, message, self._first[origin], absence=True)

    def _hoarding(self, origin: str, rate: float, latest: int) -> Finding:
        found = self._finding("ledger-growth", origin, rate, latest)
        if self._end:
            message = f"{found.message}, in outputs that the caller never let go"
            return replace(found, message=message, events=(*found.events, self._end))
        # The caller may yet let them go. A killed run cannot be told from one that goes on.
        message = f"{found.message}, in outputs that the caller still holds"
        return replace(found, message=message, verdict=Verdict.PASSED)

    def _allocated(self, event: Allocated) -> None:
        # The harness's own memory is bounded by its lanes, until it hands some to the caller.
        if event.callback and event.phase not in _CACHES:
            origin = self._origin(event)
            self._counted[event.allocation] = (origin, event.size)
            self._sizes[origin] = self._sizes.get(origin, 0) + event.size

    def _held(self, event: Held) -> None:
        if block := self._ledger.live.get(event.allocation):
            self._uncount(block.allocation)
            if block.origin != SLOT_ORIGIN:
                output = _Output(self._origin(block), block.size, self._inferences)
                self._outputs.add(block.allocation, output)

    def _origin(self, block: Allocated) -> str:
        origin = f"memory from {origin_of(block, self._run.engine_name(block.engine))}"
        self._first.setdefault(origin, block.seq)
        return origin

    def _released(self, event: Released) -> None:
        self._uncount(event.allocation)
        self._outputs.discard(event.allocation)

    def _uncount(self, allocation: int) -> None:
        if counted := self._counted.pop(allocation, None):
            origin, size = counted
            self._sizes[origin] = self._sizes.get(origin, 0) - size
            if not self._sizes[origin]:
                del self._sizes[origin]

    def _inferred(self, event: Inferred) -> None:
        # Work takes memory whether or not its request ends with it.
        self._inferences += len(event.requests) + len(event.others) or 1
        if self._inferences >= self._by_origin.due:
            self._by_origin.add(self._inferences, self._sizes.copy())
            self._outputs.sample(self._inferences)

    def _sampled(self, event: MemorySampled) -> None:
        if event.unattributed is not None and self._inferences >= self._outside.due:
            self._first.setdefault(_UNATTRIBUTED, event.seq)
            self._outside.add(self._inferences, {_UNATTRIBUTED: event.unattributed})

    def _ended(self, event: RunEnded) -> None:
        self._end = event.seq

    def _warming(self, event: LaneOpened | GraphCaptured) -> None:
        """Contexts live outside the allocator, and these two caches of them are bounded."""
        self._outside = Series(self._inferences)


def origin_of(block: Allocated, engine: str) -> str:
    """What to blame for an allocation: the user's own line, or else its engine and phase."""
    parts = [block.origin, block.engine and engine, block.phase and f"phase {block.phase}"]
    return ", ".join(str(part) for part in parts if part) or "an unknown origin"
