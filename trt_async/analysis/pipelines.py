"""Follows one run's pipelines, joins their stages to the engines' events, and keeps the slowest.

A pipeline is set aside for a while before it is looked at, because a stall of the event loop, or
the resumption of an engine's batch, may be logged just after it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from msgspec.structs import astuple

from trt_async.analysis.critical_path import critical_path
from trt_async.analysis.measures import MAX_ENGINES, Histogram, entry
from trt_async.analysis.stage_times import Breakdown, Pipeline, Placed
from trt_async.analysis.tail import FEW
from trt_async.analysis.times import Request, dropped
from trt_async.events import (
    STAGE_KEY,
    Dropped,
    Inferred,
    InstanceChanged,
    LoopStalled,
    PipelineEnded,
    Stage,
)
from trt_async.events.latency import parts_of
from trt_async.gates.requests import Tally

_SET_ASIDE = 256
_REMEMBERED_STAGES = 1 << 15  # At least this many of the engines' latest, and at most twice that.
_REMEMBERED_INTERVALS = 64  # Of stalls, and of crashes.


@dataclass
class Served:
    """The pipelines that clients began at one model. Only those that were answered are timed."""

    tally: Tally = field(default_factory=Tally)
    latency: Histogram = field(default_factory=Histogram)
    breakdown: Breakdown = field(default_factory=Breakdown)
    slowest: list[Pipeline] = field(default_factory=list)

    def add(self, pipeline: Pipeline) -> None:
        self.latency.add(pipeline.us)
        self.breakdown.add(pipeline)
        if len(self.slowest) < FEW or pipeline.us > self.slowest[-1].us:
            self.slowest = slowest_of([*self.slowest, pipeline])


@dataclass
class _Outage:
    """An instance had crashed, and had not been replaced."""

    instance: tuple[str, int, int]  # Its model, its version and its number.
    start: float
    end: float = inf


class Pipelines:
    """With ``wanted``, it keeps only that request. ``late`` has the engines' ``Resumed``."""

    def __init__(self, wanted: int | None, late: Mapping[tuple[int, ...], Sequence[int]]) -> None:
        self.models: dict[str, Served] = {}
        self.found: Pipeline | None = None
        self.examples: dict[str, int] = {}  # A request that got no answer, for each reason.
        self._wanted = wanted
        self._late = late
        self._aside: deque[PipelineEnded] = deque()
        #: By a stage's id: its engine's name, the event that ended it, and its place in that.
        self._ends: dict[int, tuple[str, Inferred | Dropped, int]] = {}
        self._older_ends = self._ends.copy()
        self._stalls: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_INTERVALS)
        self._outages: deque[_Outage] = deque(maxlen=_REMEMBERED_INTERVALS)

    def ended(self, event: PipelineEnded) -> None:
        first = event.stages[0]
        entry(self.models, first.model, Served, MAX_ENGINES).tally.pipeline_ended(event)
        if first.outcome != "answered":
            self.examples.setdefault(first.outcome or "failed", event.request)
        if event.request == self._wanted or (self._wanted is None and first.outcome == "answered"):
            self._aside.append(event)
            self.settle(leaving=_SET_ASIDE)

    def engine_ended(self, engine: str, event: Inferred | Dropped) -> None:
        contexts = [event.context] if isinstance(event, Dropped) else event.context
        for index, context in enumerate(contexts):
            if type(stage := context.get(STAGE_KEY)) is int:
                self._ends[stage] = engine, event, index
        if len(self._ends) > _REMEMBERED_STAGES:
            self._ends, self._older_ends = {}, self._ends

    def stalled(self, event: LoopStalled) -> None:
        self._stalls.append((event.timestamp - event.lag_us / 1e6, event.timestamp))

    def instance_changed(self, event: InstanceChanged) -> None:
        instance = event.name, event.version, event.instance
        for outage in self._outages:
            if outage.instance == instance:
                outage.end = min(outage.end, event.timestamp)
        if event.outcome == "crashed":
            self._outages.append(_Outage(instance, event.timestamp))

    def settle(self, leaving: int = 0) -> None:
        while len(self._aside) > leaving:
            pipeline = self._placed(self._aside.popleft())
            if self._wanted is None:
                model = pipeline.event.stages[0].model
                entry(self.models, model, Served, MAX_ENGINES).add(pipeline)
            else:
                self.found = pipeline

    def forget(self) -> None:
        self._ends.clear()
        self._older_ends.clear()

    def engine_requests(self) -> Iterator[Request]:
        """Those that want evidence: in each pipeline that is kept, the one that cost it most."""
        kept = [pipeline for served in self.models.values() for pipeline in served.slowest]
        for pipeline in [self.found] if self.found else kept:
            if request := costliest_request(pipeline.stages):
                yield request

    def _placed(self, event: PipelineEnded) -> Pipeline:
        stages = event.stages
        requests = [self._request(stage) if stage.id else None for stage in stages]
        waits = list(map(_wait_us, stages, requests))
        shares = critical_path(stages, [wait or 0 for wait in waits])
        began = event.timestamp - stages[0].total_us / 1e6
        excused = [self._excused(stage, began) for stage in stages]
        return Pipeline(event, list(map(Placed, stages, waits, shares, requests, excused)))

    def _request(self, stage: Stage) -> Request | None:
        if not (found := self._ends.get(stage.id) or self._older_ends.get(stage.id)):
            return None
        engine, event, index = found
        if isinstance(event, Dropped):
            return dropped(engine, event)
        size = len(event.requests)
        late = self._late.get(event.requests) or (0,) * size
        if not index < size == len(event.queued_us) == len(late) == (len(event.before_us) or size):
            return None
        times = (*astuple(parts_of(event, index, late[index])), 0)
        return Request(engine, event, index, times, late[index])

    def _excused(self, stage: Stage, began: float) -> dict[str, float]:
        if not stage.wait_us:
            return {}
        start = began + (stage.start_us + stage.turn_us) / 1e6
        end = began + (stage.start_us + stage.wait_us) / 1e6
        down = [
            (outage.start, outage.end)
            for outage in self._outages
            if outage.instance[:2] == (stage.model, stage.version)
        ]
        stalled = self._stalls and self._stalls[-1][1] > start
        excused = {
            "sequence": stage.turn_us,
            "crash": down and _overlap_us(down, start, end) / max(stage.instances, 1),
            "loop": stalled and _overlap_us(self._stalls, start, end),
        }
        return {cause: us for cause, us in excused.items() if us}


def slowest_of(pipelines: Iterable[Pipeline]) -> list[Pipeline]:
    return sorted(pipelines, key=attrgetter("us"), reverse=True)[:FEW]


def costliest_request(stages: Iterable[Placed]) -> Request | None:
    """Of the engines' stages, that which has most of the critical path."""
    joined = [placed for placed in stages if placed.request]
    return max(joined, key=lambda it: it.share.waited + it.share.ran).request if joined else None


def _wait_us(stage: Stage, request: Request | None) -> int | None:
    if stage.wait_us is not None:
        return min(stage.wait_us, stage.total_us)
    if request is None:
        return 0 if stage.kind == "ensemble" else None
    event = request.event
    queued = event.queued_us if isinstance(event, Dropped) else event.queued_us[request.index]
    return min(stage.turn_us + queued, stage.total_us)


def _overlap_us(intervals: Iterable[tuple[float, float]], start: float, end: float) -> float:
    return 1e6 * sum(max(min(until, end) - max(since, start), 0) for since, until in intervals)
