"""Follows every owner through the lifecycle table, on behalf of the gate that judges it."""

from collections import Counter, deque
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
    Released,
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

# A context's owners come and go with the traffic, so only the last released are remembered. A
# callback to a forgotten one, or a step that it refuses, is still a finding, which says less.
_OF_CONTEXTS = (Interface.OUTPUT_ALLOCATOR, Interface.PROFILER)
_REMEMBERED = 4096


@dataclass(slots=True)
class Life:
    interface: Interface
    state: State = State.CREATED
    since: int = 0  # The seq of the event that put it in that state.
    draining: int = 0  # Callbacks that were running at its detach, and so may still end.


class Lifecycle:
    """Also the gate for the interfaces that have nothing to judge but their lifecycle."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.owners: dict[int, Life] = {}
        self._released: deque[int] = deque()
        self.callbacks: Counter[Interface] = Counter()
        self.blamed: set[Interface] = set()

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
            unknown = f"owner {event.owner} was called before it was created, or once released"
            self._run.find("lifecycle", "callback-order", unknown, event.seq, absence=True)
            return
        self.callbacks[life.interface] += count
        if life.state is State.ATTACHED or life.state is also:
            return
        if life.draining:
            life.draining -= 1
            return
        when = "before it was attached" if life.state is State.CREATED else f"once {life.state}"
        message = f"owner {event.owner} was called {when}"
        # A lost attach explains any state but the last, and a lost hand-over any release.
        absence = life.state is not State.RELEASED or isinstance(event, Released)
        self._find(life, "callback-order", message, life.since, event.seq, absence=absence)

    def forget_callbacks(self) -> None:
        self.callbacks.clear()
        self.blamed.clear()

    def result(self) -> Result:
        called = any(n for kind, n in self.callbacks.items() if GATE_OF[kind] == "lifecycle")
        return self._run.conclude("lifecycle", used=called, called=called)

    def _created(self, event: OwnerCreated) -> None:
        self.owners[event.owner] = Life(event.interface, since=event.seq)

    def _stepped(self, event: OwnerStepped) -> None:
        life = self.owners.get(event.owner)
        if event.status in WRONG_STEP:
            message = f"owner {event.owner}: {event.diagnostic}"
            if life:
                self._find(life, "owner-steps", message, life.since, event.seq)
            else:  # A checkpoint does not carry an owner that has been released.
                self._run.find("lifecycle", "owner-steps", message, event.seq)
        elif life and event.status is Status.OK:
            if (life.state, event.step) not in LIFECYCLE:
                message = f"owner {event.owner} took the step {event.step} while {life.state}"
                self._find(life, "owner-steps", message, life.since, event.seq, absence=True)
            life.state, life.since = state_after(event), event.seq
            life.draining = event.in_flight if life.state is State.DETACHED else 0
            life.interface = event.interface or life.interface
            if life.state is State.RELEASED and life.interface in _OF_CONTEXTS:
                self._released.append(event.owner)
                if len(self._released) > _REMEMBERED:
                    self.owners.pop(self._released.popleft(), None)

    def _failed(self, event: CallbackFailed) -> None:
        if not event.escaped:
            return
        message = f"{event.callback} raised into TensorRT: {event.diagnostic}"
        if life := self.owners.get(event.owner):
            # The interface was used, though this may be the only event to say so.
            self.callbacks[life.interface] = max(self.callbacks[life.interface], 1)
            self._find(life, "no-throw", message, event.seq)
        else:  # Its owner is forgotten or was lost in a gap, which excuses nothing.
            self._run.find("lifecycle", "no-throw", message, event.seq)

    def _find(
        self, life: Life, check: str, message: str, *events: int, absence: bool = False
    ) -> None:
        self.blamed.add(life.interface)
        gate = GATE_OF[life.interface]
        if gate == "algorithms":
            check = "result-lifetime"
        if gate != "debug":  # Which derives the same, and more, from its snapshots.
            self._run.find(gate, check, message, *events, absence=absence)


_STATE_AFTER = {step: state for (_, step), state in LIFECYCLE.items()}


def state_after(event: OwnerStepped) -> State:
    """Where a step that succeeded leads, whatever the log shows before it."""
    return _STATE_AFTER[event.step]
