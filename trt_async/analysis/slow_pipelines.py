"""Why pipelines were slow, as frozen records. Every time in them is in seconds."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from trt_async.analysis.bottlenecks import bottleneck
from trt_async.analysis.causes import ENDINGS, seconds
from trt_async.analysis.measures import Histogram, clip, counted, format_us
from trt_async.analysis.pipelines import Served, costliest_request, slowest_of
from trt_async.analysis.stage_times import Breakdown, Pipeline, Placed, StageTimes
from trt_async.events import Kind
from trt_async.gates import Requests
from trt_async.gates.results import Record

_ENDINGS = ENDINGS | {"closed": "was refused by a closed model"}


class _Blamed(Record, frozen=True):
    """``stage`` is the model with most of the critical path, and ``cause`` what it did most there.

    ``add_instances`` is the Python model that the remedy is to give more instances, if it is that.
    """

    stage: str | None
    cause: Literal["waited", "ran"] | None
    add_instances: str | None
    summary: str
    evidence: list[str]
    remedy: str


class TimedStage(Record, frozen=True):
    """``critical`` is its own time on the critical path. ``request`` is its id in its engine."""

    model: str
    version: int
    kind: Kind
    outcome: str
    parent: int | None
    depth: int
    start: float
    seconds: float
    wait: float | None
    critical: float
    request: int | None


class SlowPipeline(_Blamed, frozen=True):
    """``event`` is the ``seq`` of its end."""

    id: int
    run: str
    model: str
    event: int
    outcome: str
    seconds: float
    context: dict[str, Any]
    stages: list[TimedStage]

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        event, first = pipeline.event, pipeline.event.stages[0]
        outcome, model = first.outcome or "failed", clip(first.model)
        found = bottleneck(Breakdown([pipeline]).models, "its")
        evidence = [*_endings(pipeline), *found.evidence]
        request = costliest_request(it for it in pipeline.stages if it.stage.model == found.stage)
        if request and request.evidence:
            evidence += [f"There it was request {request.id}.", *request.evidence]
        if omitted := sum(stage.omitted for stage in event.stages):
            evidence.append(f"The log does not list {counted(omitted, 'further call')}.")
        was_slow = outcome in ("answered", "expired", "cancelled")
        ended = f"Request {event.request} to {model} {_ENDINGS[outcome]}"
        return cls(
            found.stage,
            found.cause,
            found.add_instances if was_slow else None,
            f"{ended} after {format_us(pipeline.us)}. {found.sentence}".rstrip(),
            evidence,
            found.remedy if was_slow else "",
            event.request,
            event.run,
            model,
            event.seq,
            outcome,
            seconds(pipeline.us),
            event.context,
            list(_timed(pipeline.stages)),
        )


class StageFigures(Record, frozen=True):
    """``seconds`` and ``wait`` are means over its ``calls``. ``share`` is of the critical path."""

    model: str
    kind: Kind
    calls: int
    seconds: float
    wait: float | None
    share: float

    @classmethod
    def of(cls, model: str, times: StageTimes, whole: int) -> Self:
        mean = seconds(times.total_us / times.calls)
        wait = seconds(times.wait_us / times.split) if times.split else None
        return cls(model, times.kind, times.calls, mean, wait, times.critical / (whole or 1))


class PipelineGroup(_Blamed, frozen=True):
    """The requests that clients sent to one model. The figures are of all that were answered."""

    requests: Requests
    median: float | None
    p99: float | None
    stages: list[StageFigures]
    slowest: list[SlowPipeline]

    @classmethod
    def of(cls, model: str, runs: Sequence[Served]) -> Self:
        latency, breakdown = Histogram(), Breakdown()
        for served in runs:
            latency.merge(served.latency)
            breakdown.merge(served.breakdown)
        count, models = latency.counts.total(), breakdown.models
        found = bottleneck(models, "its" if count == 1 else "their")
        median, p99 = latency.percentile(50), latency.percentile(99)
        summary = f"No request to {model} was answered."
        if count:
            summary = (
                f"{counted(count, 'answered request')} to {model} took {format_us(median)} at the "
                f"median, and {format_us(p99)} at p99. {found.sentence}"
            )
        whole = sum(times.critical for times in models.values())
        return cls(
            found.stage,
            found.cause,
            found.add_instances,
            summary.rstrip(),
            list(found.evidence),
            found.remedy,
            sum((served.tally.counts() for served in runs), Requests()),
            seconds(median) if count else None,
            seconds(p99) if count else None,
            [StageFigures.of(name, times, whole) for name, times in models.items()],
            [*map(SlowPipeline.of, slowest_of(it for served in runs for it in served.slowest))],
        )


def _timed(stages: Sequence[Placed]) -> Iterator[TimedStage]:
    depths: list[int] = []
    for index, (stage, wait_us, share, request, _) in enumerate(stages):
        parent = stage.parent if stage.parent < index else None
        depths.append(0 if parent is None else depths[parent] + 1)
        yield TimedStage(
            clip(stage.model),
            stage.version,
            stage.kind,
            stage.outcome or "unfinished",
            parent,
            depths[-1],
            seconds(stage.start_us),
            seconds(stage.total_us),
            None if wait_us is None else seconds(wait_us),
            seconds(share.waited + share.ran),
            request.id if request else None,
        )


def _endings(pipeline: Pipeline) -> Iterator[str]:
    """Where it went wrong: at the innermost of the stages that ended as it did."""
    first, *rest = pipeline.event.stages
    if first.outcome not in ("answered", "cancelled"):
        outcome = first.outcome or "failed"
        origin = next((stage for stage in reversed(rest) if stage.outcome == outcome), first)
        said = f"The stage {clip(origin.model)} {_ENDINGS[outcome]}."
        yield f"{said} {clip(pipeline.event.diagnostic, 512)}".rstrip()
