"""A debug listener's snapshot, as a fold of its events."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from msgspec import field
from msgspec.structs import replace

from trt_async.events import (
    CallbackFailed,
    Collected,
    Event,
    Expecting,
    Line,
    OwnerStepped,
    Shape,
    State,
    Status,
    Step,
    TensorSeen,
)
from trt_async.gates.excerpt import excerpt
from trt_async.gates.lifecycle import WRONG_STEP, state_after
from trt_async.gates.results import Evidence, Record

Cited = tuple[int, ...]  # The seq of the first few events of a kind. Empty means none.
_MOST_CITED = 8


class DebugSnapshot(Record, frozen=True):
    owner: int
    line: Line
    state: State = State.CREATED
    last_operation: str = "create"
    last_status: Status = Status.OK
    last_tensor: str = ""
    last_dtype: str = ""
    last_location: str = ""
    last_shape: Shape = ()
    invocations: int = 0
    failures: int = 0
    in_flight: int = 0
    most_in_flight: int = 0
    release_requested: bool = False
    #: What the object in place overrode, at every attach. None if TensorRT was not asked.
    methods: tuple[str, ...] | None = None
    context: int = 0
    confirmed: bool | None = None  # By TensorRT, at every attach. None if it was not asked.
    last_attach: Cited = ()
    second_attaches: Cited = ()  # While it was already on a context.
    stuck_attaches: Cited = ()  # Failed, and yet left the owner in place.
    displacements: Cited = ()  # At detach, something else was in its place.
    escaped_views: Cited = ()
    unread_tensors: Cited = ()
    escaped_exceptions: Cited = ()
    wrong_steps: Cited = ()  # A detach or release out of turn.
    stray_callbacks: Cited = ()  # While it was not attached.
    awaited: tuple[str, ...] = ()  # In the enqueue that is running.
    missing: dict[str, int] = field(default_factory=dict)  # Never arrived, and when first.
    draining: int = 0  # Callbacks that were running at its detach, and so may still end.
    evidence: Evidence = "dry-run"
    run_ended: bool = False
    lossy: bool = False  # Events are missing.

    @property
    def attached(self) -> bool:
        return self.state is State.ATTACHED

    @property
    def released(self) -> bool:
        return self.state is State.RELEASED

    def __str__(self) -> str:
        return (
            f"line={self.line} owner={self.owner} state={self.state} "
            f"invocations={self.invocations} failures={self.failures} in_flight={self.in_flight} "
            f"operation={self.last_operation} tensor={self.last_tensor!r}"
        )


def advance(now: DebugSnapshot, event: Event) -> DebugSnapshot:
    """The snapshot after one more of its owner's events."""
    changes: dict[str, Any] = {}

    def cite(name: str, applies: bool) -> None:
        if applies:
            changes[name] = (*getattr(now, name), event.seq)[:_MOST_CITED]

    def did(operation: str, status: Status, in_flight: int = 0) -> None:
        changes.update(last_operation=str(operation), last_status=status)
        changes["most_in_flight"] = max(now.most_in_flight, in_flight)

    match event:
        case OwnerStepped():
            ok, attaching = event.status is Status.OK, event.step is Step.ATTACH
            in_place = None if event.found is None else event.found == now.owner
            did(event.step, event.status, event.in_flight)
            changes.update(in_flight=event.in_flight, failures=now.failures + (not ok))
            if ok:
                changes["state"] = state_after(event)
                changes["draining"] = event.in_flight if event.step is Step.DETACH else 0
            if ok and attaching:
                changes["context"] = event.context
                if event.found is not None:
                    before = event.methods if now.methods is None else now.methods
                    changes["methods"] = tuple(name for name in event.methods if name in before)
                answers = {in_place, now.confirmed if now.last_attach else True}
                changes["confirmed"] = next(a for a in (False, None, True) if a in answers)
                changes["last_attach"] = (event.seq,)
            if event.step is Step.RELEASE:
                changes["release_requested"] = True
            second = attaching and now.attached
            cite("second_attaches", second)
            cite("wrong_steps", event.status in WRONG_STEP and not second)
            cite("stuck_attaches", attaching and not ok and in_place is True)
            displaced = event.step is Step.DETACH and in_place is False
            cite("displacements", displaced and now.confirmed is not False)
        case TensorSeen():
            did("process_debug_tensor", event.status, event.in_flight)
            changes.update(
                last_tensor=event.tensor,
                last_dtype=event.dtype,
                last_location=event.location,
                last_shape=event.shape,
                invocations=now.invocations + 1,
                in_flight=event.in_flight - 1,
                draining=max(now.draining - 1, 0),
                awaited=tuple(name for name in now.awaited if name != event.tensor),
            )
            cite("escaped_views", event.escaped)
            cite("unread_tensors", event.status is Status.RUNTIME_ERROR)
            cite("stray_callbacks", not now.attached and not now.draining)
        case CallbackFailed():
            did(event.callback, Status.RUNTIME_ERROR)
            changes["failures"] = now.failures + 1
            cite("escaped_exceptions", event.escaped)
        case Expecting():
            changes["awaited"] = event.tensors
        case Collected():
            owed = now.awaited if event.status is Status.OK else ()
            changes.update(awaited=(), missing=dict.fromkeys(owed, event.seq) | now.missing)
    return replace(now, **changes)


def debug_snapshot(events: Iterable[Event], owner: int) -> DebugSnapshot:
    """The snapshot of a debug listener after ``events``, which may be any prefix of a run."""
    own = excerpt(events, owner, "debug")
    evidence: Evidence = "runtime" if own.real else "dry-run"
    first = DebugSnapshot(owner, own.line, evidence=evidence, run_ended=own.ended, lossy=own.lossy)
    return reduce(advance, own.events, first)
