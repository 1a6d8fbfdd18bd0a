"""Puts a pipeline on record as one request.

A pipeline is a client's request to a Python model or an ensemble. That is its first stage, and each
request that a stage makes of another model is one more. A Python model calls on behalf of its whole
batch, so one stage may be in many pipelines, and it may outlive any of them. A pipeline's event is
made when its first stage ends, from what the others have come to by then.

A call that no pipeline waits for, such as a background thread's, is a stage of none.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace
from structlog.contextvars import bind_contextvars, reset_contextvars

from trt_async.errors import Closed, Error, Expired, Overloaded
from trt_async.events import MAX_STAGES, STAGE_KEY, Ending, PipelineEnded, Stage
from trt_async.owners import Journal
from trt_async.owners.journal import describe, scrub
from trt_async.recording.context_vars import bound_context
from trt_async.runtime.spans import Tracing
from trt_async.serving.interface import Inference
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.models.stage_spans import StageSpan

_LONGEST_DIAGNOSTIC = 512  # A model that fails every request would otherwise fill the log.
_LONGEST_LABEL = 256  # As for any value of an event's context.
_HISTORY = attrgetter("arrived", "visits")
_TURNED_AWAY: dict[type, Ending] = {Overloaded: "overloaded", Expired: "expired", Closed: "closed"}


class Recorder:
    """For the stages that one version of a model runs."""

    def __init__(self, spec: ModelSpec, journal: Journal, run: str) -> None:
        self.model, self.version, self.kind = scrub(spec.name), spec.version, spec.kind
        self.instances = len(spec.python.instances) if spec.python else 0
        self.emit = journal.emit
        self.requests, self.stages = journal.counter("request"), journal.counter("stage")
        self.tracing = Tracing()
        self.run = run

    def stage(
        self,
        outcome: Ending | None,
        parent: int,
        origin: float,
        times: tuple[float, float, float, float, float],
        number: int = 0,
    ) -> Stage:
        arrived, had_turn, started, executed, ended = times
        if self.kind == "python" and outcome in _TURNED_AWAY.values():
            started = ended
        return Stage(
            self.model,
            self.version,
            self.kind,
            outcome,
            parent,
            int((arrived - origin) * 1e6),
            int((ended - arrived) * 1e6),
            max(int((started - arrived) * 1e6), 0) if started else None,
            max(int((ended - started - executed) * 1e6), 0) if executed else 0,
            int((had_turn - arrived) * 1e6),
            self.instances,
            number,
        )


class _Pipeline:
    __slots__ = ("id", "omitted", "stages")

    def __init__(self, number: int, stages: "list[tuple[Any, int]]") -> None:
        self.id = number
        #: Each ``OpenStage`` or ``Stage``, with its parent's index. It is emptied at the end.
        self.stages = stages
        self.omitted: dict[int, int] = {}  # By a stage's index, its calls that found no room.

    def add(self, stage: "OpenStage | Stage", parent: int) -> int:
        """Return its index, or 0 if it is left out."""
        if (index := len(self.stages)) >= MAX_STAGES:
            self.omitted[parent] = self.omitted.get(parent, 0) + 1
            return 0
        if index:
            self.stages.append((stage, parent))
        return index

    def graft(self, calls: Self, index: int) -> None:
        """Add all the stages of ``calls`` but its first, which stands for ours with this index."""
        places = {0: index}
        for own, (stage, parent) in enumerate(calls.stages[1:], 1):
            if parent in places and (place := self.add(stage, places[parent])):
                places[own] = place
        for own in calls.omitted.keys() & places:
            self.omitted[places[own]] = self.omitted.get(places[own], 0) + calls.omitted[own]

    def finished(self, origin: float, now: float) -> list[Stage]:
        stages = [
            stage if type(stage) is Stage else stage._as_stage(parent, origin, now)
            for stage, parent in self.stages
        ]
        for index, omitted in self.omitted.items():
            stages[index] = replace(stages[index], omitted=omitted)
        return stages


class OpenStage:
    """Make it and ``end`` it in the request's own task."""

    __slots__ = (
        *("_arrived", "_ended", "_error", "_had_turn", "_id", "_outcome", "_own"),
        *("_places", "_recorder", "_request", "_span", "_executed", "_started", "_tokens"),
    )

    def __init__(self, recorder: Recorder, request: Inference, arrived: float) -> None:
        self._recorder = recorder
        self._request: Inference | None = request
        self._arrived = self._had_turn = arrived
        self._started = self._executed = self._ended = 0.0
        self._outcome: Ending | None = None
        self._error: BaseException | None = None
        self._own = None if request.callers else _Pipeline(next(recorder.requests), [(self, 0)])
        #: The pipelines that it is in, and its index in each. It has none once it has ended.
        self._places: Sequence[tuple[_Pipeline, int]] = (
            [(self._own, 0)] if self._own else self._join(request.callers)
        )
        self._id, self._tokens = 0, None
        if recorder.kind == "engine":  # Its own events then say which stage they are about.
            self._id = next(recorder.stages)
            self._tokens = bind_contextvars(**{STAGE_KEY: self._id})
        self._span: StageSpan | None = None
        if recorder.tracing.is_on():
            self._span = self._start_span(request)

    def had_turn(self) -> None:
        """The earlier steps of its sequence are over."""
        self._had_turn = perf_counter()

    def failed(self, error: BaseException) -> None:
        """The request raised this, or a decoupled model sent it as a response."""
        self._error = error

    def end(self) -> None:
        request, error = self._request, self._error
        assert request is not None
        self._ended, self._started = perf_counter(), request.started
        self._executed = request.executed
        self._outcome = ending(error, request.started)
        # The request refers to this, and the collector does not look for cycles through requests.
        self._request, self._error, self._places = None, None, ()
        in_context = not isinstance(error, GeneratorExit)  # The collector runs in any context.
        if self._tokens and in_context:
            reset_contextvars(**self._tokens)
        if self._span:
            self._span.end(self._as_stage(0, self._arrived, self._ended), error)
        if self._own:
            if request.submitted or not isinstance(error, Error):  # Or the server has refused it.
                self._recorder.emit(self._event(self._own, error))
            self._own.stages.clear()

    def _join(self, callers: Sequence[Inference]) -> list[tuple[_Pipeline, int]]:
        places = []
        for caller in callers:
            for pipeline, parent in caller.stage._places if caller.stage else ():
                if index := pipeline.add(self, parent):
                    places.append((pipeline, index))
        return places

    def _start_span(self, request: Inference) -> StageSpan | None:
        recorder, own = self._recorder, self._own
        about = {"run": recorder.run, **({"request": own.id} if own else {})}
        callers = [each.stage._span for each in request.callers if each.stage and each.stage._span]
        name = f"{'pipeline' if own else 'stage'} {recorder.model}"
        return StageSpan.start(recorder.tracing, name, about, None if own else callers)

    def _event(self, pipeline: _Pipeline, error: BaseException | None) -> PipelineEnded:
        stages = tuple(pipeline.finished(self._arrived, self._ended))
        return PipelineEnded(pipeline.id, stages, bound_context() or {}, _diagnostic(error))

    def _as_stage(self, parent: int, origin: float, now: float) -> Stage:
        started = self._request.started if self._request else self._started
        times = (self._arrived, self._had_turn, started, self._executed, self._ended or now)
        return self._recorder.stage(self._outcome, parent, origin, times, self._id)


class Calls:
    """Stands for a stage of some of a bundle's requests, and gathers the stages that it makes."""

    __slots__ = ("_places", "pipeline")
    _span = None

    def __init__(self) -> None:
        self.pipeline = _Pipeline(0, [(None, 0)])
        self._places = ((self.pipeline, 0),)


class Visit(Struct, eq=False, gc=False):
    """How a stage ended, for all of the requests that it ended together."""

    recorder: Recorder
    outcome: Ending
    started: float
    executed: float
    ended: float
    calls: Calls | None

    def stage(self, origin: float, arrived: float) -> Stage:
        times = (arrived, arrived, self.started, self.executed, self.ended)
        return self.recorder.stage(self.outcome, 0, origin, times)


class Recorded(Protocol):
    """A request of a bundle."""

    number: int
    label: str
    arrived: float
    visits: tuple[Visit, ...]  # The steps of its ensemble. Each began as the one before it ended.
    stages: tuple[int, ...]  # The id of each of those that was for an engine.


def record(requests: Sequence[Recorded], whole: Visit, error: BaseException | None) -> None:
    """Each request gets an event of its own, in which ``whole`` is the first stage."""
    emit, diagnostic = whole.recorder.emit, _diagnostic(error)
    for (origin, visits), alike in groupby(requests, _HISTORY):
        pipeline, arrived, engines = _Pipeline(0, [(whole.stage(origin, origin), 0)]), origin, []
        for visit in visits:
            if index := pipeline.add(visit.stage(origin, arrived), 0):
                if visit.calls:
                    pipeline.graft(visit.calls.pipeline, index)
                elif visit.recorder.kind == "engine":
                    engines.append(index)
            arrived = visit.ended
        if whole.calls:
            pipeline.graft(whole.calls.pipeline, 0)
        stages = pipeline.finished(origin, whole.ended)
        for request in alike:
            for index, number in zip(engines, request.stages, strict=False):
                stages[index] = replace(stages[index], id=number)
            emit(PipelineEnded(request.number, (*stages,), context_of(request.label), diagnostic))


def context_of(label: str) -> dict[str, Any]:
    return {"request_id": label[:_LONGEST_LABEL]} if label else {}


def _diagnostic(error: BaseException | None) -> str:
    return describe(error)[:_LONGEST_DIAGNOSTIC] if isinstance(error, Exception) else ""


def ending(error: BaseException | None, started: float) -> Ending:
    """Once a Python model has begun on a request, an error of any class is its failure."""
    if error is None:
        return "answered"
    if not isinstance(error, Exception):
        return "cancelled"
    return "failed" if started else _TURNED_AWAY.get(type(error), "failed")
