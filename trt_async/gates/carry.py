"""Which earlier events still matter, so that the rest of a run can be judged without the start."""

from collections.abc import Iterable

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
    Gap,
    Held,
    Inferred,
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

#: For each stream, the events that show how far it is known to have got. The first says how far.
Proofs = dict[int, tuple[Waited | Synchronized, ...]]


class Carry:
    """Files each event under what it is about, and forgets the file when that is over."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], list[AnyEvent]] = {}
        self._live: dict[int, Allocated] = {}
        self._work: dict[int, dict[tuple[int, ...], Submitted]] = {}
        self._finished: Proofs = {}
        self._awaits: dict[int, Proofs] = {}

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Submitted:
                self._work.setdefault(event.stream, {})[event.uses] = event
            elif type(event) is Synchronized:
                self._work.pop(event.stream, None)
                self._finished[event.stream] = (event,)
                if event.stream in self._awaits:
                    self._learn(self._finished, self._awaits.pop(event.stream), event)
            elif type(event) is not Inferred:
                self._file(event)

    def checkpoint(self) -> Checkpoint:
        self._forget_what_is_over()
        files: list[Iterable[AnyEvent]] = [self._live.values(), *self._kept.values()]
        files += [work.values() for work in self._work.values()]
        for proofs in (self._finished, *self._awaits.values()):
            files += proofs.values()
        by_seq = {event.seq: event for file in files for event in file}
        return Checkpoint(tuple(by_seq[seq] for seq in sorted(by_seq)))

    def _file(self, event: Event) -> None:
        kept = self._kept
        match event:
            case Waited():
                proofs = {**self._awaits.get(event.on, {}), event.on: ()}
                self._learn(self._awaits.setdefault(event.stream, {}), proofs, event)
            case Allocated():
                self._live[event.allocation] = event
            case Held():
                kept["held", event.allocation] = [event]
            case Released(status=Status.OK):
                self._live.pop(event.allocation, None)
                kept.pop(("held", event.allocation), None)
                if event.stream is None:  # It waited for the whole device.
                    kept[("idle",)] = [event]
                    self._work.clear()
            case Expecting():
                kept["enqueue", event.owner, event.request] = [event]
            case OutputRequested() | TensorSeen():
                kept.get(("enqueue", event.owner, event.request), []).append(event)
            case Collected():
                kept.pop(("enqueue", event.owner, event.request), None)
            case OwnerCreated() | OwnerStepped(status=Status.OK):
                kept.setdefault(("owner", event.owner), []).append(event)
            case EngineOpened():
                kept["engine", event.engine] = [event]
            case EngineClosed():
                kept.pop(("engine", event.engine), None)
            case RunStarted() | DeviceFailed() | Gap():  # After a gap, all of this is in doubt.
                kept.setdefault((event.event,), [event])

    def _learn(self, known: Proofs, news: Proofs, step: Waited | Synchronized) -> None:
        for stream, earlier in news.items():
            proof = (*earlier, step)
            if proof[0].seq > max(_reach(known, stream), _reach(self._finished, stream)):
                known[stream] = proof

    def _forget_what_is_over(self) -> None:
        live = self._live
        self._work = {
            stream: {
                uses: event
                for uses, event in work.items()
                if event.seq > _reach(self._finished, stream) and not live.keys().isdisjoint(uses)
            }
            for stream, work in self._work.items()
        }
        busy = {stream for stream, work in self._work.items() if work}
        streams = busy | {block.stream for block in live.values()}
        for proofs in (self._finished, *self._awaits.values()):
            for stream in proofs.keys() - streams:
                del proofs[stream]
        holders = {block.owner for block in live.values()}
        for key, (*_, last) in list(self._kept.items()):
            match last:
                case OwnerStepped(step=Step.RELEASE) if last.owner not in holders:
                    del self._kept[key]


def _reach(proofs: Proofs, stream: int) -> int:
    return proofs[stream][0].seq if stream in proofs else 0
