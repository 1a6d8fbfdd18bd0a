"""The growth gate: does memory, by origin, keep rising with the number of inferences?"""

from collections.abc import Iterator
from itertools import pairwise

from trt_async.events import (
    Allocated,
    GraphCaptured,
    Held,
    Inferred,
    LaneOpened,
    MemorySampled,
    Released,
)
from trt_async.gates.ledger import Ledger
from trt_async.gates.results import Finding, Result, format_bytes
from trt_async.gates.run import MAX_FINDINGS, Handlers, Run

MIN_INFERENCES = 40
_WINDOWS = 4
_MOST_POINTS = 256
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
            self._stride = max(1, (inferences - self._start) // len(self._points))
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
            floors, peaks = [min(v) for v in values], [max(v) for v in values]
            rises = [after - before for before, after in pairwise(floors)]
            if (
                min(rises) > 0  # A one-off cost rises once.
                and floors[-1] > peaks[0]  # Noise stays within its own range.
                and peaks[-1] > peaks[-2]  # A cache that has filled is flat at the end,
                and 2 * rises[-1] >= rises[0]  # and one that is nearly full slows down.
            ):
                yield origin, sum(rises) / (windows[-1][0][0] - windows[0][0][0]), latest


class GrowthGate:
    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run = run
        self._ledger = ledger
        self.inferences = 0
        self._sizes: dict[str, int] = {}
        self._counted: dict[int, tuple[str, int]] = {}  # Origin and size, by allocation.
        self._first: dict[str, int] = {}  # The seq of each origin's first event.
        self._by_origin = Series()
        self._outside = Series()

    def handlers(self) -> Handlers:
        return {
            Allocated: self._allocated,
            Held: self._held,
            Released: self._released,
            Inferred: self._inferred,
            MemorySampled: self._sampled,
            LaneOpened: self._warming,
            GraphCaptured: self._warming,
        }

    def result(self) -> Result:
        series = {"ledger-growth": self._by_origin, "unattributed-growth": self._outside}
        unseen = [check for check in series if not series[check].windows()]
        findings = [
            self._finding(check, *growth) for check in series for growth in series[check].rising()
        ]
        short = [f"too short to judge: fewer than {MIN_INFERENCES} inferences"]
        return self._run.conclude(
            "growth",
            findings[:MAX_FINDINGS],
            unseen=unseen,
            notes=short if self.inferences < MIN_INFERENCES else [],
        )

    def _finding(self, check: str, origin: str, rate: float, latest: int) -> Finding:
        message = (
            f"{origin} grows by {format_bytes(rate)} for each inference, "
            f"and has reached {format_bytes(latest)}"
        )
        absence = check == "ledger-growth"
        return self._run.finding("growth", check, message, self._first[origin], absence=absence)

    def _allocated(self, event: Allocated) -> None:
        # The harness's own memory is bounded by its lanes, until it hands some to the caller.
        if event.callback:
            self._count(event)

    def _held(self, event: Held) -> None:
        block = self._ledger.live.get(event.allocation)
        if block and event.allocation not in self._counted:
            self._count(block)

    def _count(self, block: Allocated) -> None:
        origin = f"memory from {origin_of(block, self._run.engine_name(block.engine))}"
        self._counted[block.allocation] = (origin, block.size)
        self._sizes[origin] = self._sizes.get(origin, 0) + block.size
        self._first.setdefault(origin, block.seq)

    def _released(self, event: Released) -> None:
        if counted := self._counted.pop(event.allocation, None):
            origin, size = counted
            self._sizes[origin] = self._sizes.get(origin, 0) - size
            if not self._sizes[origin]:
                del self._sizes[origin]

    def _inferred(self, event: Inferred) -> None:
        self.inferences += len(event.requests) or 1
        if self.inferences >= self._by_origin.due:
            self._by_origin.add(self.inferences, self._sizes.copy())

    def _sampled(self, event: MemorySampled) -> None:
        if event.unattributed is not None and self.inferences >= self._outside.due:
            self._first.setdefault(_UNATTRIBUTED, event.seq)
            self._outside.add(self.inferences, {_UNATTRIBUTED: event.unattributed})

    def _warming(self, event: LaneOpened | GraphCaptured) -> None:
        """Contexts live outside the allocator, and these two caches of them are bounded."""
        self._outside = Series(self.inferences)


def origin_of(block: Allocated, engine: str) -> str:
    """What to blame for an allocation: the user's own line, or else its engine and phase."""
    parts = [block.origin, block.engine and engine, block.phase and f"phase {block.phase}"]
    return ", ".join(str(part) for part in parts if part) or "an unknown origin"
