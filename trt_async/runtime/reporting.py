"""The events with which requests end."""

from typing import Any, Literal

from trt_async.errors import InvalidInput, OutOfMemory
from trt_async.events import Dropped, Inferred, Status
from trt_async.execution.job import Job
from trt_async.owners.journal import scrub
from trt_async.scheduling.actions import Resolve
from trt_async.tensors.call import Call

_STATUS = {OutOfMemory: Status.OUT_OF_MEMORY, InvalidInput: Status.INVALID_ARGUMENT}


def inferred(resolve: Resolve, lane: int, job: Job) -> Inferred:
    batch, error = resolve.batch, resolve.error
    calls: list[Any] = resolve.requests
    path: Literal["enqueue", "replay"] = "enqueue" if job.replay is None else "replay"
    run_us = int((resolve.now - batch.started) * 1e6)
    ids = [call.id for call in calls]
    contexts = [call.context for call in calls]
    others: tuple[int, ...] = ()
    if len(calls) < len(job.parts):
        ended = set(ids)
        others = tuple(call.id for call, _, _ in job.parts if call.id not in ended)
    return Inferred(
        batch.engine,
        lane,
        path,
        tuple(ids),
        tuple([int((call.started - call.arrived) * 1e6) for call in calls]),
        run_us,
        tuple(context or {} for context in contexts) if any(contexts) else (),
        Status.OK if error is None else _STATUS.get(type(error), Status.RUNTIME_ERROR),
        "" if error is None else scrub(str(error)),
        others,
    )


def inferred_alone(engine: int, lane: int, job: Job, now: float) -> Inferred:
    """For a request that was replayed as it arrived."""
    call = job.parts[0][0]
    context = () if call.context is None else (call.context,)
    return Inferred(
        engine, lane, "replay", (call.id,), (0,), int((now - call.arrived) * 1e6), context
    )


def dropped(
    engine: int,
    call: Call,
    reason: Literal["cancelled", "expired", "failed", "overloaded", "closed"],
    now: float,
) -> Dropped:
    waited = (call.started or now) - call.arrived
    return Dropped(engine, call.id, reason, call.context or {}, int(waited * 1e6))
