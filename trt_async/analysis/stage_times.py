"""The time of one pipeline or of many, added up for each model that ran a stage."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trt_async.analysis.critical_path import Share
from trt_async.analysis.measures import MAX_ENGINES, entry
from trt_async.analysis.times import Request
from trt_async.events import Kind, PipelineEnded, Stage
from trt_async.events.latency import CAUSES


class Placed(NamedTuple):
    """A stage, with what the rest of the log says about it."""

    stage: Stage
    wait_us: int | None  # None if the log does not split its time.
    share: Share
    request: Request | None  # An engine's.
    #: Parts of a Python model's wait that more instances would not have saved, by their cause.
    excused: dict[str, float]


@dataclass(eq=False)
class Pipeline:
    event: PipelineEnded
    stages: list[Placed]

    @property
    def us(self) -> int:
        return self.event.stages[0].total_us


@dataclass(slots=True)
class StageTimes:
    """Microseconds. Those that end in ``_us`` are of whole stages, and the rest are on the
    critical path."""

    kind: Kind = "engine"
    instances: int = 0
    calls: int = 0
    split: int = 0  # The calls whose wait is known.
    total_us: int = 0
    wait_us: int = 0
    late_us: int = 0
    waited: int = 0
    ran: int = 0
    unlisted: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    callees: Counter[str] = field(default_factory=Counter)  # What a Python model ran, by model.
    causes: Counter[str] = field(default_factory=Counter)  # An engine's, of its whole requests.

    @property
    def critical(self) -> int:
        return self.waited + self.ran

    @property
    def run_us(self) -> int:
        return self.total_us - self.wait_us

    def add(self, placed: Placed) -> None:
        stage, share = placed.stage, placed.share
        self.kind, self.instances = stage.kind, stage.instances
        self.calls += 1
        self.split += placed.wait_us is not None
        self.total_us += stage.total_us
        self.wait_us += placed.wait_us or 0
        self.late_us += stage.late_us
        self.waited += share.waited
        self.ran += share.ran
        self.unlisted += share.unlisted
        for cause, us in placed.excused.items():
            self.excused[cause] += int(us * share.waited / (stage.wait_us or 1))
        if placed.request and (share.waited or share.ran):
            for cause, us in zip(CAUSES, placed.request.times, strict=False):
                self.causes[cause] += int(us)

    def merge(self, other: "StageTimes") -> None:
        self.kind, self.instances = other.kind, other.instances
        for name in self.__slots__[2:]:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Breakdown:
    """The models are in the order of their first stages."""

    def __init__(self, pipelines: Iterable[Pipeline] = ()) -> None:
        self.models: dict[str, StageTimes] = {}
        for pipeline in pipelines:
            self.add(pipeline)

    def add(self, pipeline: Pipeline) -> None:
        above: list[tuple[StageTimes, ...]] = []  # For each stage, the Python models that wait.
        for index, placed in enumerate(pipeline.stages):
            stage, times = placed.stage, self._times(placed.stage.model)
            times.add(placed)
            callers = above[stage.parent] if stage.parent < index else ()
            for caller in callers:
                if stage.model in self.models:
                    caller.callees[stage.model] += placed.share.waited + placed.share.ran
            above.append((*callers, times) if stage.kind == "python" else callers)

    def merge(self, other: "Breakdown") -> None:
        for model, times in other.models.items():
            self._times(model).merge(times)

    def _times(self, model: str) -> StageTimes:
        return entry(self.models, model, StageTimes, MAX_ENGINES)
