"""Puts a pipeline on record as one request.

A pipeline is a client's request to a Python model or an ensemble. That is its first stage, and each
request that a stage makes of another model is one more. A Python model calls on behalf of its whole
batch, so one stage may be in many pipelines, and it may outlive any of them. A pipeline's event is
made when its first stage ends, from what the others have come to by then.

A call that no pipeline waits for, such as a background thread's, is a stage of none.
"""

from collections.abc import Sequence
from time import perf_counter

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


class _Pipeline:
    __slots__ = ("id", "omitted", "stages")

    def __init__(self, number: int, first: "OpenStage") -> None:
        self.id = number
        self.stages = [(first, 0)]  # Each with its parent's index. It is emptied at the end.
        self.omitted: dict[int, int] = {}  # By a stage's index, its calls that found no room.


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
        self._own = None if request.callers else _Pipeline(next(recorder.requests), self)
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
        self._outcome = _ending(error, request)
        # The request refers to this, and the collector does not look for cycles through requests.
        self._request, self._error, self._places = None, None, ()
        in_context = not isinstance(error, GeneratorExit)  # The collector runs in any context.
        if self._tokens and in_context:
            reset_contextvars(**self._tokens)
        if self._span:
            self._span.end(self._as_stage(0, 0, self._arrived, self._ended), error)
        if self._own:
            if request.submitted or not isinstance(error, Error):  # Or the server has refused it.
                self._recorder.emit(self._event(self._own, error))
            self._own.stages.clear()

    def _join(self, callers: Sequence[Inference]) -> list[tuple[_Pipeline, int]]:
        places = []
        for caller in callers:
            for pipeline, parent in caller.stage._places if caller.stage else ():
                if len(stages := pipeline.stages) >= MAX_STAGES:
                    pipeline.omitted[parent] = pipeline.omitted.get(parent, 0) + 1
                elif stages:
                    places.append((pipeline, len(stages)))
                    stages.append((self, parent))
        return places

    def _start_span(self, request: Inference) -> StageSpan | None:
        recorder, own = self._recorder, self._own
        about = {"run": recorder.run, **({"request": own.id} if own else {})}
        callers = [each.stage._span for each in request.callers if each.stage and each.stage._span]
        name = f"{'pipeline' if own else 'stage'} {recorder.model}"
        return StageSpan.start(recorder.tracing, name, about, None if own else callers)

    def _event(self, pipeline: _Pipeline, error: BaseException | None) -> PipelineEnded:
        stages = [
            stage._as_stage(parent, pipeline.omitted.get(index, 0), self._arrived, self._ended)
            for index, (stage, parent) in enumerate(pipeline.stages)
        ]
        diagnostic = describe(error)[:_LONGEST_DIAGNOSTIC] if isinstance(error, Exception) else ""
        return PipelineEnded(pipeline.id, tuple(stages), bound_context() or {}, diagnostic)

    def _as_stage(self, parent: int, omitted: int, origin: float, now: float) -> Stage:
        recorder, arrived, ended = self._recorder, self._arrived, self._ended or now
        started = self._request.started if self._request else self._started
        if recorder.kind == "python" and self._outcome in _TURNED_AWAY.values():
            started = ended
        return Stage(
            recorder.model,
            recorder.version,
            recorder.kind,
            self._outcome,
            parent,
            int((arrived - origin) * 1e6),
            int((ended - arrived) * 1e6),
            max(int((started - arrived) * 1e6), 0) if started else None,
            max(int((ended - started - self._executed) * 1e6), 0) if self._executed else 0,
            int((self._had_turn - arrived) * 1e6),
            recorder.instances,
            self._id,
            omitted,
        )


def _ending(error: BaseException | None, request: Inference) -> Ending:
    """Once a Python model has begun on a request, an error of any class is its failure."""
    if error is None:
        return "answered"
    if not isinstance(error, Exception):
        return "cancelled"
    return "failed" if request.started else _TURNED_AWAY.get(type(error), "failed")
