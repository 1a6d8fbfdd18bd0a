"""What went wrong in a run, or slower than it might, in the words of the events that say so."""

import re
from dataclasses import dataclass

from trt_async.analysis.measures import OTHERS, clip
from trt_async.events import (
    CallbackFailed,
    Declined,
    DeviceFailed,
    ErrorReported,
    Event,
    Gap,
    Inferred,
    InstanceChanged,
    LoadFailed,
    PipelineEnded,
    Refused,
    Rollout,
    Status,
    Unbatched,
)
from trt_async.gates.requests import describe_crash

MAX_INCIDENTS = 20  # Of the failures, and as many of the rest.
LONGEST_REASON = 2000

_NUMBER = re.compile(r"\d[\d,.]*")
_FOR_MEMORY = (
    "Raise memory_limit or free the GPU. To need less, lower lanes, graphs or max_batch, narrow "
    "the ranges of the shapes, or hold fewer device outputs."
)
_FOR_A_LOAD = "Change the model or its options as that says, and try it with trt-async run."
_FOR_A_REQUEST = "Its caller got this error. Compare its inputs with those that were answered."


@dataclass
class Incident:
    """``reason`` is the first one's. A ``remedy`` marks a failure, which some caller has met."""

    what: str
    reason: str
    remedy: str = ""
    count: int = 0

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}" if self.reason else self.what


def incident(event: Event, engine: str = "") -> Incident | None:
    """``engine`` is the name of the event's own, if that is known."""
    of = f" of {engine}" if engine else ""
    match event:
        case Gap():
            return Incident("Events were lost", event.reason)
        case Declined(what="paging"):
            return Incident(f"The weights{of} could not be paged out", event.reason)
        case Declined():
            return Incident(f"{engine or 'An engine'} did without a {event.what}", event.reason)
        case Unbatched():
            return Incident(f"Sequences{of} run apart", event.reason)
        case Refused():
            return Incident(
                f"An allocation{engine and f' for {engine}'} was refused", event.diagnostic
            )
        case CallbackFailed():
            return Incident(f"{event.callback} raised", event.diagnostic)
        case DeviceFailed():
            return Incident("The device failed", event.diagnostic)
        case ErrorReported():
            return Incident("TensorRT reported", event.message)
        case LoadFailed():
            return Incident(f"{event.name} failed to load", event.diagnostic, _FOR_A_LOAD)
        case Rollout(outcome="failed"):
            return Incident(f"A rollout of {event.name} failed", event.diagnostic, _FOR_A_LOAD)
        case InstanceChanged(outcome="crashed"):
            return Incident(f"Python {describe_crash(event)}", "")
        case PipelineEnded() if event.stages[0].outcome == "failed":
            what = f"A request to {event.stages[0].model} failed"
            return Incident(what, event.diagnostic, _FOR_A_REQUEST)
        case Inferred() if event.status is not Status.OK:
            if event.others and not event.requests:
                return Incident(
                    f"An execution{of} failed, and no request with it", event.diagnostic
                )
            remedy = _FOR_MEMORY if event.status is Status.OUT_OF_MEMORY else _FOR_A_REQUEST
            return Incident(f"An inference{of} failed", event.diagnostic, remedy)
    return None


class Incidents:
    """Those whose reasons differ only in their numbers are counted together."""

    def __init__(self) -> None:
        self._failures: dict[tuple[str, str], Incident] = {}
        self._others: dict[tuple[str, str], Incident] = {}
        self._refusal = ""  # The reason for the latest refused allocation.

    @property
    def failures(self) -> list[Incident]:
        return sorted(self._failures.values(), key=lambda it: -it.count)

    @property
    def others(self) -> list[Incident]:
        return list(self._others.values())

    def add(self, event: Event, engine: str) -> None:
        if (new := incident(event, engine)) is None:
            return
        if isinstance(event, Refused):
            self._refusal = event.diagnostic
        elif new.remedy and self._refusal and self._refusal in new.reason:
            new.remedy = _FOR_MEMORY
        new.what, new.reason = clip(new.what, LONGEST_REASON), clip(new.reason, LONGEST_REASON)
        kept = self._failures if new.remedy else self._others
        key = new.what, _NUMBER.sub("", new.reason)
        if key not in kept and len(kept) >= MAX_INCIDENTS:
            key, new = (OTHERS, ""), Incident(OTHERS, "")
        kept.setdefault(key, new).count += 1
