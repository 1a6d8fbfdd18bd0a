"""Follows every owner through the lifecycle table, on behalf of the gate that judges it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from trt_async.events import (
    LIFECYCLE,
    BuildProgressed,
    CallbackFailed,
    ErrorReported,
    Interface,
    LayerTimed,
    Logged,
    OwnerCreated,
    OwnerStepped,
    State,
    Status,
)
from trt_async.gates.results import Result
from trt_async.gates.run import Handlers, Run

GATE_OF = dict.fromkeys(Interface, "lifecycle") | {
    Interface.GPU_ALLOCATOR: "ledger",
    Interface.GPU_ASYNC_ALLOCATOR: "ledger",
    Interface.OUTPUT_ALLOCATOR: "output",
    Interface.DEBUG_LISTENER: "debug",
    Interface.ALGORITHM_SELECTOR: "algorithms",
}

WRONG_STEP = (Status.INVALID_STATE, Status.NOT_READY)


@dataclass(slots=True)
class Life:
    interface: Interface
    state: State = State.CREATED
    since: int = 0  # The seq of the event that put it in that state.


class Lifecycle:
    """Also the gate for the interfaces that have nothing to judge but their lifecycle."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.owners: dict[int, Life] = {}
        self.callbacks: Counter[Interface] = Counter()

    def handlers(self) -> Handlers:
        return {
            OwnerCreated: self._created,
            OwnerStepped: self._stepped,
            CallbackFailed: self._failed,
            **dict.fromkeys([Logged, ErrorReported, LayerTimed, BuildProgressed], self.called),
        }

    def called(self, event: Any, *, count: bool = True, also: State | None = None) -> None:
        """Note a callback, which is in order while its owner is attached, or ``also``."""
        life = self.owners.get(event.owner)
        if life is None:
            unknown = f"owner {event.owner} was called, but never created"
            self._run.find("lifecycle", "callback-order", unknown, event.seq, absence=True)
            return
        self.callbacks[life.interface] += count
        if life.state is not State.ATTACHED and life.state is not also:
            when = "before it was attached" if life.state is State.CREATED else f"once {life.state}"
            message = f"owner {event.owner} was called {when}"
            certain = life.state is State.RELEASED
            self._find(life, "callback-order", message, life.since, event.seq, absence=not certain)

    def result(self) -> Result:
        called = any(n for kind, n in self.callbacks.items() if GATE_OF[kind] == "lifecycle")
        return self._run.conclude("lifecycle", used=called, called=called)

    def _created(self, event: OwnerCreated) -> None:
        self.owners[event.owner] = Life(event.interface, since=event.seq)

    def _stepped(self, event: OwnerStepped) -> None:
        life = self.owners.get(event.owner)
        if life is None:
            return
        if event.status in WRONG_STEP:
            message = f"owner {event.owner}: {event.diagnostic}"
            self._find(life, "owner-steps", message, life.since, event.seq)
        elif event.status is Status.OK:
            if (life.state, event.step) not in LIFECYCLE:
                message = f"owner {event.owner} took the step {event.step} while {life.state}"
                self._find(life, "owner-steps", message, life.since, event.seq, absence=True)
            life.state, life.since = state_after(event), event.seq
            life.interface = event.interface or life.interface

    def _failed(self, event: CallbackFailed) -> None:
        if event.escaped and (life := self.owners.get(event.owner)):
            message = f"{event.callback} raised into TensorRT: {event.diagnostic}"
            self._find(life, "no-throw", message, event.seq)

    def _find(self, life: Life, check: str, message: str, *events: int, **how: bool) -> None:
        gate = GATE_OF[life.interface]
        if gate == "algorithms":
            check = "result-lifetime"
        if gate != "debug":  # Which derives the same, and more, from its snapshots.
            self._run.find(gate, check, message, *events, **how)


_STATE_AFTER = {step: state for (_, step), state in LIFECYCLE.items()}


def state_after(event: OwnerStepped) -> State:
    """Where a step that succeeded leads, whatever the log shows before it."""
    return _STATE_AFTER[event.step]
