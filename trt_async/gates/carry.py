"""Which earlier events still matter, so that the rest of a run can be judged without the start."""

from collections.abc import Iterable

from msgspec.structs import replace

from trt_async.events import (
    Allocated,
    AnyEvent,
    Checkpoint,
    Collected,
    DeviceFailed,
    EngineClosed,
    EngineOpened,
    Event,
    Expecting,
    Held,
    OutputRequested,
    OwnerCreated,
    OwnerStepped,
    Released,
    RunStarted,
    Status,
    Step,
    Submitted,
    Synchronized,
    TensorSeen,
    Waited,
)


class Carry:
    """Files each event under what it is about, and forgets the file when that is over."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], list[AnyEvent]] = {}

    def feed(self, events: Iterable[Event]) -> None:
        kept = self._kept
        for event in events:
            match event:
                case Submitted() | Waited():
                    kept.setdefault(("work", event.stream), []).append(event)
                case Synchronized():
                    waits = [e for e in kept.pop(("work", event.stream), ()) if type(e) is Waited]
                    earlier = [] if waits else kept.get(("stream", event.stream), [])[:-1]
                    kept["stream", event.stream] = [*earlier, *waits, event]
                case RunStarted() | DeviceFailed():
                    kept[(event.event,)] = [event]
                case OwnerStepped(step=Step.RELEASE, status=Status.OK):
                    if not self._holds_memory(event.owner):
                        kept.pop(("owner", event.owner), None)
                case OwnerCreated() | OwnerStepped(status=Status.OK):
                    kept.setdefault(("owner", event.owner), []).append(event)
                case EngineOpened():
                    kept["engine", event.engine] = [event]
                case EngineClosed():
                    kept.pop(("engine", event.engine), None)
                case Allocated() | Held():
                    kept.setdefault(("memory", event.allocation), []).append(event)
                case Released(status=Status.OK):
                    kept.pop(("memory", event.allocation), None)
                case Expecting():
                    kept["enqueue", event.owner, event.request] = [event]
                case OutputRequested() | TensorSeen():
                    kept.get(("enqueue", event.owner, event.request), []).append(event)
                case Collected():
                    kept.pop(("enqueue", event.owner, event.request), None)

    def checkpoint(self) -> Checkpoint:
        events = sorted((e for file in self._kept.values() for e in file), key=lambda e: e.seq)
        return Checkpoint(tuple(map(self._without_released, events)))

    def _without_released(self, event: AnyEvent) -> AnyEvent:
        """Unfinished work may name memory whose release is queued behind it."""
        if not isinstance(event, Submitted):
            return event
        return replace(event, uses=tuple(n for n in event.uses if ("memory", n) in self._kept))

    def _holds_memory(self, owner: int) -> bool:
        files = self._kept.values()
        return any(type(file[0]) is Allocated and file[0].owner == owner for file in files)
