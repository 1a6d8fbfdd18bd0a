"""Why requests were slow, as frozen records. Every time in them is in seconds.

In each, ``causes`` has every cause with the largest first, and None for one that the log cannot
tell. ``undivided`` is time on a lane that the log does not split. Together they are all the time.
"""

from typing import Any, Self

from trt_async.analysis.causes import (
    ENDINGS,
    FOR_AN_AUDIT,
    REFUSALS,
    REMEDIES,
    blame,
    in_seconds,
    seconds,
)
from trt_async.analysis.measures import clip, counted, format_us
from trt_async.analysis.slow_pipelines import PipelineGroup, SlowPipeline
from trt_async.analysis.tail import FEW, Tail
from trt_async.analysis.times import UNDIVIDED, Request, main_cause
from trt_async.events import Dropped, Status
from trt_async.gates import Requests
from trt_async.gates.results import Record


class _Blamed(Record, frozen=True):
    cause: str | None
    causes: dict[str, float | None]
    undivided: float
    summary: str
    evidence: list[str]
    remedy: str


class SlowRequest(_Blamed, frozen=True):
    """``id`` is None for a call of a watched program. ``event`` is the ``seq`` of its end."""

    id: int | None
    run: str
    engine: str
    event: int
    outcome: str
    seconds: float | None
    rows: int | None
    priority: int | None
    context: dict[str, Any]

    @classmethod
    def of(cls, request: Request) -> Self:
        event, times, evidence = request.event, request.times, list(request.evidence or ())
        outcome: str
        if isinstance(event, Dropped):
            outcome = event.reason
        elif event.status is Status.OK:
            outcome = "answered"
        else:
            outcome = "failed"
            evidence.append(f"Its execution failed: {clip(event.diagnostic or event.status)}")
        split, cause = event.parts_us is not None, main_cause(times)
        name = f"Request {request.id}" if request.id else f"The call at event {event.seq}"
        after = f" after {format_us(request.us)}" if request.us else ""
        return cls(
            cause,
            in_seconds(times, split),
            seconds(times[UNDIVIDED]),
            f"{name} {ENDINGS[outcome]}{after}. {blame(times, 'its')}".rstrip() + _why(request),
            evidence,
            _remedy(cause, request) or REFUSALS.get(outcome, ""),
            request.id or None,
            event.run,
            request.engine,
            event.seq,
            outcome,
            seconds(request.us) if split or request.us else None,
            request.rows,
            request.priority,
            request.context,
        )


class SlowGroup(_Blamed, frozen=True):
    """The slowest ``count`` of the ``timed`` requests, which took ``threshold`` or longer.

    The evidence is that of ``example``, the slowest request that has the same main cause.
    """

    count: int
    timed: int
    threshold: float | None
    example: SlowRequest | None
    slowest: list[SlowRequest]

    @classmethod
    def of(cls, tail: Tail) -> Self:
        (count, threshold, times), kept = tail.slowest(), tail.kept()
        cause = main_cause(times)
        typical = next((it for it in kept if main_cause(it.times) == cause), None)
        example = SlowRequest.of(typical) if typical else None
        among, took = counted(tail.requests, "answered request"), f"took {format_us(threshold)}"
        if count > 1:
            summary = f"The slowest {count:,} of {among} {took} or more. {blame(times, 'their')}"
        else:
            summary = f"The slowest of {among} {took}. {blame(times, 'its')}"
        return cls(
            cause,
            in_seconds(times, split=count > 0 and not times[UNDIVIDED]),
            seconds(times[UNDIVIDED]),
            summary.rstrip() + _why(typical) if count else "No answered request was timed.",
            example.evidence if example else [],
            _remedy(cause, typical),
            count,
            tail.requests,
            seconds(threshold) if count else None,
            example,
            [SlowRequest.of(request) for request in kept[: min(count, FEW)]],
        )


class Explanation(SlowGroup, frozen=True):
    """The slowest 1% of all answered requests, and in ``engines`` that of each engine.

    For one request, ``slowest`` has each run's request of that id, and the rest is of the first.
    ``unanswered`` has the id of one request for each reason that some got no answer, and
    ``unknown`` says what could not be told. ``audits`` has a summary of each engine's audit.

    Those figures are the engines', and include the stages that they ran. ``pipelines`` has the
    requests to each Python model and ensemble. If the one request is a pipeline, then it is in
    ``matches``, and the summary, the evidence and the remedy are its own.
    """

    engines: dict[str, SlowGroup]
    requests: Requests
    unanswered: dict[str, int]
    runs: list[str]
    unknown: list[str]
    pipelines: dict[str, PipelineGroup]
    matches: list[SlowPipeline]
    crashes: list[str]
    audits: list[str]


def _why(request: Request | None) -> str:
    after_stall = request is not None and request.after_stall
    return " That queue was the backlog from a stall of the event loop." * after_stall


def _remedy(cause: str | None, request: Request | None) -> str:
    if request and request.after_audit:
        return FOR_AN_AUDIT
    return REMEDIES["loop" if request and request.after_stall else cause] if cause else ""
