"""Where a run's memory and time went: a fold beside the gates, in the same pass over the log."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trt_async.analysis.audits import AuditTotals
from trt_async.analysis.explainer import doubts
from trt_async.analysis.explanation import SlowGroup
from trt_async.analysis.incidents import Incidents
from trt_async.analysis.latencies import Latencies
from trt_async.analysis.measures import (
    MAX_ENGINES,
    OTHERS,
    Histogram,
    Point,
    Timeline,
    clip,
    entry,
    fit,
)
from trt_async.analysis.pipelines import Served
from trt_async.analysis.residence import Residence
from trt_async.analysis.slow_pipelines import PipelineGroup
from trt_async.analysis.times import Table
from trt_async.analysis.timing import Timing
from trt_async.analysis.verdicts import judge_logs, shown_verdict
from trt_async.events import (
    AlgorithmSeen,
    Allocated,
    Audited,
    CallbackFailed,
    Checkpoint,
    Declined,
    Delayed,
    DeviceFailed,
    Dropped,
    EngineClosed,
    EngineLoaded,
    EngineOpened,
    ErrorReported,
    Event,
    Gap,
    GraphCaptured,
    HostSampled,
    Inferred,
    InstanceChanged,
    LayerTimed,
    LoadFailed,
    LoopStalled,
    MemorySampled,
    Mismatched,
    PagedIn,
    PagedOut,
    Pinned,
    PipelineEnded,
    Refused,
    Released,
    Resumed,
    Rollout,
    Rotated,
    RunEnded,
    RunStarted,
    ServerRefused,
    Status,
    Unbatched,
    Unpinned,
)
from trt_async.events.reader import LogPath
from trt_async.gates import Report, Requests, RunReport, Verdict
from trt_async.gates.growth import origin_of
from trt_async.gates.judges import Judge, RunJudge
from trt_async.gates.names import SHARED
from trt_async.gates.requests import Tally

# Past these, older runs keep only their verdicts, and further names are counted together.
MAX_RUNS = 12
MAX_TROUBLED_RUNS = 12  # This many older runs keep their profiles too, because they did not pass.
MAX_SERIES = 48
MAX_LANES = 32
MAX_ORIGINS = 1000
MAX_LAYERS = 10_000


@dataclass
class Lane:
    executions: int = 0
    replays: int = 0
    busy_us: int = 0


@dataclass
class Layer:
    calls: int = 0
    ms: float = 0

    @property
    def mean_us(self) -> float:
        return 1000 * self.ms / self.calls


@dataclass
class Origin:
    allocations: int = 0
    peak: int = 0
    live: int = 0
    leaked: int = 0  # It outlived what it belonged to, even if it was released in the end.


@dataclass
class Activity:
    """What one engine did, for its own callers and as a stage of pipelines."""

    name: str = ""  # As it was given, so other engines may share it.
    engine: int = 0
    tally: Tally = field(default_factory=lambda: Tally(stages=True))
    latencies: Latencies = field(default_factory=Latencies)
    batches: Histogram = field(default_factory=Histogram)  # One size for each execution.
    lanes: dict[str, Lane] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    tactics: dict[str, str] = field(default_factory=dict)
    first: float = float("inf")  # From the start of its first execution to the end of its last.
    last: float = 0

    @property
    def requests(self) -> Requests:
        return self.tally.counts()

    def usual_batch(self) -> int:
        """The median size of the batch that a request was in."""
        by_request = Histogram()
        by_request.largest = self.batches.largest
        by_request.counts.update({size: size * n for size, n in self.batches.counts.items()})
        return by_request.percentile(50)

    def slowest_layers(self) -> list[tuple[str, Layer]]:
        return sorted(self.layers.items(), key=lambda it: -it[1].ms)

    def busy(self, lane: Lane) -> float:
        return min(1, lane.busy_us / 1e6 / max(self.last - self.first, 1e-6))


class Block(NamedTuple):
    """An allocation, with the names of its engine, of its series in the chart and of its origin."""

    event: Allocated
    engine: str
    series: str
    origin: str


class Profile:
    def __init__(self, judge: RunJudge) -> None:
        self.seconds = 0.0
        self.live = 0
        self.peak_outside: int | None = None  # The most that was sampled outside the pool.
        self.memory = Timeline()  # Live bytes, by engine and phase.
        self.samples = Timeline()  # What the driver says.
        self.host = Timeline()  # The process's resident bytes.
        self.pinned = Timeline()  # The bytes of the pinned pool.
        self.pinned_bytes = 0
        self.stalls = Timeline()  # Of the event loop, in microseconds.
        self.stalled = Histogram()
        self.engines: dict[str, Activity] = {}
        self.paged: dict[str, Residence] = {}  # The engines that were ever paged out.
        self.incidents = Incidents()
        self._ledger = judge.ledger
        self._first: Event | None = None
        self._start = 0.0
        self._relists = False
        self._timing = Timing(also=self._settled)
        self._timed_by = self._timing.handlers()
        self._names = self._timing.names
        self._series: dict[str, int] = {}
        self._origins: dict[str, Origin] = {}
        self._blocks: dict[int, Block] = {}
        self._pinned_sizes: dict[int, int] = {}  # By block.
        self._paged_out: set[int] = set()

    def apply(self, event: Event) -> None:
        if self._first is None:
            self._first, self._start = event, event.timestamp
        self.seconds = max(self.seconds, event.timestamp - self._start)
        if fold := FOLDS[type(event)]:
            fold(self, event)

    def finish(self) -> None:
        """Latencies are whole only after this, since a request's time may end in a later event."""
        self._timing.finish()

    def slow(self) -> dict[str, SlowGroup]:
        """The slowest 1% of each engine's answered requests."""
        return {name: SlowGroup.of(tail) for name, tail in self._timing.tails.items()}

    @property
    def pipelines(self) -> dict[str, Served]:
        return self._timing.pipelines.models

    @property
    def audits(self) -> dict[str, AuditTotals]:
        return self._timing.audits

    def slow_pipelines(self) -> dict[str, PipelineGroup]:
        """The requests to each Python model and ensemble, with the busiest first."""
        groups = {name: PipelineGroup.of(name, [it]) for name, it in self.pipelines.items()}
        return dict(sorted(groups.items(), key=lambda it: -it[1].requests.total))

    @property
    def peak(self) -> Point | None:
        return max(self.memory.points(), key=lambda point: point.total, default=None)

    def origins(self) -> list[tuple[str, Origin]]:
        """Leaks first, then what else is live where the log stops, then the rest by their peaks."""
        origins = {name: replace(origin) for name, origin in self._origins.items()}
        for allocation, block in self._blocks.items():
            if allocation in self._ledger.leaked:
                origins[block.origin].leaked += block.event.size
                origins[block.origin].live -= block.event.size
        return sorted(origins.items(), key=lambda it: (-it[1].leaked, -it[1].live, -it[1].peak))

    def doubts(self, run: RunReport) -> list[str]:
        """What cannot be told of its requests' times, apart from what its verdict says."""
        return list(doubts(run, self._timing))

    def _activity(self, engine: int) -> Activity:
        name = self._names[engine]
        if name not in self.engines:
            filed = fit(name, self.engines, MAX_ENGINES)
            given = OTHERS if filed == OTHERS else self._names.given(engine)
            tally = Tally(self._relists, stages=True)
            return self.engines.setdefault(filed, Activity(given, engine, tally))
        return self.engines[name]

    def _started(self, event: RunStarted) -> None:
        self._relists = event.format == 1
        self._time(event)

    def _checkpoint(self, event: Checkpoint) -> None:
        """If the log begins here, what it carried over was the state at time 0."""
        if any(carried is self._first for carried in event.carried):
            self._start, self.seconds, self.memory = event.timestamp, 0, Timeline()
            self._change("", 0)
            self.pinned = Timeline()
            self.pinned.add(Point(0, self.pinned_bytes, {}))
            for residence in self.paged.values():
                residence.restart()

    def _allocated(self, event: Allocated) -> None:
        engine = SHARED if event.shared else self._names[event.engine]
        series = fit(" · ".join(filter(None, [engine, event.phase])), self._series, MAX_SERIES)
        name = fit(origin_of(event, engine), self._origins, MAX_ORIGINS)
        origin = entry(self._origins, name, Origin, MAX_ORIGINS)
        origin.allocations += 1
        origin.live += event.size
        origin.peak = max(origin.peak, origin.live)
        self._blocks[event.allocation] = Block(event, engine, series, name)
        self._change(series, event.size)

    def _released(self, event: Released) -> None:
        if event.status is Status.OK and event.allocation in self._blocks:
            block = self._blocks.pop(event.allocation)
            size, origin = block.event.size, self._origins[block.origin]
            origin.live -= size
            origin.leaked += size * (event.allocation in self._ledger.leaked)
            self._change(block.series, 0 if event.allocation in self._paged_out else -size)
            self._paged_out.discard(event.allocation)
            if (residence := self.paged.get(block.engine)) and event.allocation in residence.sizes:
                residence.closed = self.seconds

    def _paged(self, event: PagedOut | PagedIn) -> None:
        block, is_out = self._blocks.get(event.allocation), isinstance(event, PagedOut)
        if block is None or is_out == (event.allocation in self._paged_out):
            return
        self._paged_out ^= {event.allocation}
        self._change(block.series, -block.event.size if is_out else block.event.size)
        if len(self.paged) < MAX_ENGINES:
            loaded = max(block.event.timestamp - self._start, 0)
            self.paged.setdefault(block.engine, Residence(loaded))
        if residence := self.paged.get(block.engine):
            if is_out:
                residence.paged_out(event.allocation, block.event.size, self.seconds)
            else:
                residence.paged_in(self.seconds)

    def _change(self, series: str, size: int) -> None:
        self.live += size
        if size:
            self._series[series] = self._series.get(series, 0) + size
        self.memory.add(Point(self.seconds, self.live, self._series.copy()))

    def _sampled(self, event: MemorySampled) -> None:
        if event.unattributed is not None:
            self.peak_outside = max(self.peak_outside or 0, event.unattributed)
        said = {"reserved by the pool": event.pool_reserved, "outside the pool": event.unattributed}
        if parts := {name: size for name, size in said.items() if size is not None}:
            self.samples.add(Point(self.seconds, sum(parts.values()), parts))

    def _inferred(self, event: Inferred) -> None:
        activity, run_us = self._activity(event.engine), event.run_us
        activity.tally.inferred(event)
        batch = len(event.requests) + len(event.others)
        if batch:  # A watched program's inferences are counted, and not timed.
            self._timing.inferred(event)
        if event.status is not Status.OK:
            self._incident(event)
        elif batch:
            activity.batches.add(batch)
            activity.first = min(activity.first, event.timestamp - run_us / 1e6)
            activity.last = max(activity.last, event.timestamp)
            lane = entry(activity.lanes, str(event.lane), Lane, MAX_LANES)
            lane.executions += 1
            lane.replays += event.path == "replay"
            lane.busy_us += run_us

    def _time(self, event: Event) -> None:
        self._timed_by[type(event)](event)

    def _settled(self, table: Table) -> None:
        entry(self.engines, table.engine, Activity, MAX_ENGINES).latencies.add(table)

    def _host_sampled(self, event: HostSampled) -> None:
        self.host.add(Point(self.seconds, event.resident, {}))

    def _stalled(self, event: LoopStalled) -> None:
        self._time(event)
        self.stalls.add(Point(self.seconds, event.lag_us, {}))
        self.stalled.add(event.lag_us)

    def _refused(self, event: Refused) -> None:
        self._time(event)
        self._incident(event)

    def _dropped(self, event: Dropped) -> None:
        self._activity(event.engine).tally.dropped(event)
        self._time(event)

    def _timed(self, event: LayerTimed) -> None:
        layer = entry(self._activity(event.engine).layers, event.layer, Layer, MAX_LAYERS)
        layer.calls += 1
        layer.ms += event.ms

    def _chosen(self, event: AlgorithmSeen) -> None:
        tactics = self._activity(event.engine).tactics
        choice = " ".join(filter(None, [event.implementation, event.tactic]))
        if choice and len(tactics) < MAX_LAYERS:  # Two unknown tactics are not the same one.
            tactics[clip(event.layer)] = clip(choice)

    def _python_or_ensemble(self, event: PipelineEnded | InstanceChanged) -> None:
        self._time(event)
        self._incident(event)

    def _incident(self, event: Event) -> None:
        engine = getattr(event, "engine", 0)
        self.incidents.add(event, self._names[engine] if engine else "")

    def _pinned(self, event: Pinned | Unpinned) -> None:
        if isinstance(event, Pinned):
            self._pinned_sizes |= dict.fromkeys(event.blocks, event.size)
            self.pinned_bytes += event.size * len(event.blocks)
        else:
            self.pinned_bytes -= sum(self._pinned_sizes.pop(block, 0) for block in event.blocks)
        self.pinned.add(Point(self.seconds, self.pinned_bytes, {}))


#: The events that a profile or a trace takes. Those with no fold only move the clock.
FOLDS: dict[type[Event], Callable[[Profile, Any], None] | None] = {
    **dict.fromkeys([Rotated, EngineLoaded, GraphCaptured, ServerRefused]),
    **dict.fromkeys(
        [Gap, Declined, Unbatched, CallbackFailed, DeviceFailed, ErrorReported, LoadFailed],
        Profile._incident,
    ),
    **dict.fromkeys([EngineOpened, EngineClosed, Resumed, Delayed], Profile._time),
    **dict.fromkeys([Audited, Mismatched], Profile._time),
    **dict.fromkeys([PipelineEnded, InstanceChanged], Profile._python_or_ensemble),
    RunStarted: Profile._started,
    Rollout: Profile._incident,
    Pinned: Profile._pinned,
    Unpinned: Profile._pinned,
    RunEnded: lambda profile, event: profile.finish(),
    Checkpoint: Profile._checkpoint,
    Refused: Profile._refused,
    HostSampled: Profile._host_sampled,
    LoopStalled: Profile._stalled,
    Allocated: Profile._allocated,
    Released: Profile._released,
    PagedOut: Profile._paged,
    PagedIn: Profile._paged,
    MemorySampled: Profile._sampled,
    Inferred: Profile._inferred,
    Dropped: Profile._dropped,
    LayerTimed: Profile._timed,
    AlgorithmSeen: Profile._chosen,
}


def profile_logs(
    paths: Sequence[LogPath], *, last: bool = False, also: Callable[[Event], None] | None = None
) -> tuple[Report, dict[str, Profile]]:
    """Judge the logs, and profile their latest runs and the worst of the earlier ones.

    ``also`` sees the events of ``FOLDS``.
    """
    profiles: dict[str, Profile] = {}
    latest: deque[tuple[str, RunJudge]] = deque()
    troubled: dict[str, Verdict] = {}

    def retire(run: str, judge: RunJudge) -> None:
        """When there is no room, an inconclusive run goes before a failed one, oldest first."""
        if (verdict := shown_verdict(judge.report())) is Verdict.PASSED:
            del profiles[run]
            return
        troubled[run] = verdict
        if len(troubled) > MAX_TROUBLED_RUNS:
            mildest = min(troubled, key=lambda name: troubled[name] is Verdict.FAILED)
            del troubled[mildest], profiles[mildest]

    def new_judge(run: str) -> RunJudge:
        def apply(event: Event) -> None:
            if run in profiles:
                profiles[run].apply(event)
            if also:
                also(event)

        judge = RunJudge(also=dict.fromkeys(FOLDS, apply))
        profiles[run] = Profile(judge)
        latest.append((run, judge))
        if len(latest) > MAX_RUNS:
            retire(*latest.popleft())
        return judge

    report = judge_logs(Judge(new_judge), paths, last=last)
    for profile in profiles.values():
        profile.finish()
    return report, {run.run: profiles[run.run] for run in report.runs if run.run in profiles}
