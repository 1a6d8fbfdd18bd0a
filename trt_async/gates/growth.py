"""The growth gate: does memory, by origin, keep rising with the number of inferences?

Outputs that were handed to the caller are judged apart from the rest. They are hoarded only if
their number keeps rising and the caller never lets them go, which is known only at the close.
The slots of sequences are bounded and do not count. The ledger finds one that outlives its engine.
Host memory is the whole process's and not only the harness's, so its growth is only a warning.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from trt_async.events import (
    SAMPLE_ORIGIN,
    SLOT_ORIGIN,
    Allocated,
    Checkpoint,
    EngineClosed,
    EngineLoaded,
    EngineOpened,
    GraphCaptured,
    Held,
    HostSampled,
    Inferred,
    LaneOpened,
    MemorySampled,
    PagedOut,
    Released,
    Returned,
    RunEnded,
)
from trt_async.gates.host import HOST, Host
from trt_async.gates.ledger import Ledger
from trt_async.gates.names import SHARED
from trt_async.gates.results import NOWHERE, Finding, Place, Result, Verdict, format_bytes
from trt_async.gates.run import MAX_FINDINGS, Handlers, Run
from trt_async.gates.series import MIN_INFERENCES, WINDOWS, Series, steady_rate

_CACHES = ("lane", "graph")  # The phases in which the harness fills its bounded caches.
_UNATTRIBUTED = "device memory outside the allocator"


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
            if rate := steady_rate([window[0] for window in windows], sizes):
                yield origin, rate, totals[-1]


class GrowthGate:
    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run = run
        self._ledger = ledger
        self._inferences = 0
        self._sizes: dict[str, int] = {}
        self._counted: dict[int, tuple[str, int]] = {}  # Origin and size, by allocation.
        self._first: dict[str, int] = {}  # The seq of each origin's first event.
        self._places: dict[str, Place] = {}
        self._by_origin = Series()
        self._outside = Series()
        self._outputs = Outputs()
        self._host = Host()
        self._copied: set[int] = set()  # The weights of which the host has a copy.
        self._end = 0  # The seq of the run's last event.

    def handlers(self) -> Handlers:
        return {
            Allocated: self._allocated,
            Held: self._held,
            Returned: lambda event: self._outputs.discard(event.allocation),
            Released: self._released,
            PagedOut: self._paged_out,
            Inferred: self._inferred,
            MemorySampled: self._sampled,
            HostSampled: self._host_sampled,
            EngineOpened: lambda event: self._host.loading.add(event.engine),
            EngineLoaded: lambda event: self._host.loading.discard(event.engine),
            EngineClosed: lambda event: self._host.loading.discard(event.engine),
            # A checkpoint carries an engine's opening, and does not say whether it has loaded.
            Checkpoint: lambda event: self._host.loading.clear(),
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
        findings += [
            replace(self._finding("host-growth", *growth), verdict=Verdict.PASSED)
            for growth in self._host.rising()
        ]
        few = f"{MIN_INFERENCES} inferences"
        if self._inferences >= MIN_INFERENCES:
            few = f"{4 * WINDOWS} executions"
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
        place = self._places.get(origin, NOWHERE)._replace(size=latest, request=0)
        return self._run.finding(
            "growth", check, message, self._first[origin], absence=True, place=place
        )

    def _hoarding(self, origin: str, rate: float, latest: int) -> Finding:
        found = self._finding("ledger-growth", origin, rate, latest)
        if self._end:
            message = f"{found.message}, in outputs that the caller never let go"
            return replace(found, message=message, events=(*found.events, self._end))
        # The caller may yet let them go. A killed run cannot be told from one that goes on.
        message = f"{found.message}, in outputs that the caller still holds"
        return replace(found, message=message, verdict=Verdict.PASSED)

    def _allocated(self, event: Allocated) -> None:
        if event.origin == SAMPLE_ORIGIN:
            self._host.compiling.add(event.allocation)
        # The harness's own memory is bounded by its lanes, until it hands some to the caller.
        if event.callback and not event.shared and event.phase not in _CACHES:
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
        # Under ``watch`` the name is a line of the program, which may leak an engine on each pass.
        names = self._run.names
        engine = names.given(block.engine) if self._run.watched else names[block.engine]
        origin = f"memory from {origin_of(block, engine)}"
        if origin not in self._first:
            self._first[origin] = block.seq
            self._places[origin] = names.place_of(block)
        return origin

    def _released(self, event: Released) -> None:
        self._uncount(event.allocation)
        self._outputs.discard(event.allocation)
        self._host.compiling.discard(event.allocation)
        self._copied.discard(event.allocation)

    def _paged_out(self, event: PagedOut) -> None:
        """Weights count wherever they are. Only their first move takes more of the host."""
        if event.allocation not in self._copied:
            self._copied.add(event.allocation)
            self._host.restart(self._inferences)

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
        self._host.inferred(self._inferences, event)

    def _sampled(self, event: MemorySampled) -> None:
        if event.unattributed is not None and self._inferences >= self._outside.due:
            self._first.setdefault(_UNATTRIBUTED, event.seq)
            self._outside.add(self._inferences, {_UNATTRIBUTED: event.unattributed})

    def _host_sampled(self, event: HostSampled) -> None:
        self._first.setdefault(HOST, event.seq)
        self._host.resident = event.resident

    def _ended(self, event: RunEnded) -> None:
        self._end = event.seq

    def _warming(self, event: LaneOpened | GraphCaptured) -> None:
        """Contexts live outside the allocator, and these two caches of them are bounded."""
        self._outside = Series(self._inferences)
        self._host.restart(self._inferences)


def origin_of(block: Allocated, engine: str) -> str:
    """What to blame for an allocation: the user's own line, or else its engine and phase."""
    whose = SHARED if block.shared else block.engine and engine
    parts = [block.origin, whose, block.phase and f"phase {block.phase}"]
    return ", ".join(str(part) for part in parts if part) or "an unknown origin"
