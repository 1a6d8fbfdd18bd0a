"""Which earlier events still matter, so that the rest of a run can be judged without the start."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from trt_async.events import (
    Allocated,
    AnyEvent,
    Checkpoint,
    Collected,
    DeviceFailed,
    Dropped,
    Earlier,
    EngineClosed,
    EngineOpened,
    Event,
    Expecting,
    Gap,
    Held,
    Inferred,
    Leased,
    LeaseEnded,
    Marked,
    OutputRequested,
    OwnerCreated,
    OwnerStepped,
    PagedIn,
    PagedOut,
    Pinned,
    PipelineEnded,
    Released,
    Resumed,
    Returned,
    RunStarted,
    SlotCleared,
    Status,
    Step,
    Stepped,
    Submitted,
    Synchronized,
    TensorSeen,
    Unpinned,
    Waited,
)
from trt_async.gates.order import REMEMBERED_MARKS

#: For each stream, the events that show how far it is known to have got. The first says how far.
Proofs = dict[int, tuple[Marked | Waited | Synchronized, ...]]


class CheckpointBuilder:
    """Files each event under what it is about, and forgets the file when that is over."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], list[AnyEvent]] = {}
        self._live: dict[int, Allocated] = {}
        #: For each stream, its unfinished work: the latest with each set of uses and writes.
        self._work: dict[int, dict[object, Submitted]] = {}
        self._foreign: set[int] = set()  # What producers wrote, for requests that have not ended.
        self._unfilled: set[int] = set()  # Weights that are paged in, and not yet copied back.
        self._steps: dict[int, Stepped] = {}  # For each slot, the batch of its latest step.
        self._pinned: dict[int, Pinned] = {}  # By block, while it is in the pool or has an owner.
        self._unpinned: dict[int, Unpinned] = {}  # By block, while it still has an owner.
        self._leases: dict[int, Leased] = {}
        self._marks: dict[int, Proofs] = {}
        self._finished: Proofs = {}
        self._awaits: dict[int, Proofs] = {}

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Submitted:
                self._work.setdefault(event.stream, {})[event.uses, event.writes] = event
                if event.kind == "producer":
                    self._foreign.update(event.writes)
                elif self._unfilled and event.kind == "copy":
                    for allocation in self._unfilled.intersection(event.writes):
                        self._filled(allocation)
            elif type(event) is Synchronized and event.stream is not None:
                self._work.pop(event.stream, None)
                self._finished[event.stream] = (event,)
                if event.stream in self._awaits:
                    self._learn(self._finished, self._awaits.pop(event.stream), event)
            elif type(event) is Leased:
                self._leases[event.block] = event
            elif type(event) is LeaseEnded:
                self._leases.pop(event.block, None)
                if self._unpinned.pop(event.block, None):
                    del self._pinned[event.block]
            elif type(event) is Stepped:
                for slot in event.slots:
                    self._steps[slot] = event
            elif type(event) is Inferred:
                if self._foreign:
                    self._foreign.difference_update(-n for n in (*event.requests, *event.others))
            elif type(event) not in (Resumed, PipelineEnded):  # These are many, and none is kept.
                self._file(event)

    def checkpoint(self, earlier: Earlier | None = None) -> Checkpoint:
        self._forget_what_is_over()
        files: list[Iterable[AnyEvent]] = [self._live.values(), *self._kept.values()]
        files += [work.values() for work in self._work.values()]
        files += [self._latest_steps(), self._leases.values()]
        files += [_cut_down(self._pinned), _cut_down(self._unpinned)]
        for proofs in (self._finished, *self._awaits.values(), *self._marks.values()):
            files += proofs.values()
        by_seq = {event.seq: event for file in files for event in file}
        return Checkpoint(tuple(by_seq[seq] for seq in sorted(by_seq)), earlier=earlier)

    def _file(self, event: Event) -> None:
        kept = self._kept
        match event:
            case Marked():
                self._learn(self._marks.setdefault(event.mark, {}), self._now(event.stream), event)
                if len(self._marks) > 2 * REMEMBERED_MARKS:
                    self._marks = dict(list(self._marks.items())[-REMEMBERED_MARKS:])
            case Waited():
                proofs = self._marks.get(event.mark, {}) if event.mark else self._now(event.on)
                self._learn(self._awaits.setdefault(event.stream, {}), proofs, event)
            case Synchronized():
                self._idle(event)
            case Dropped():
                self._foreign.discard(-event.request)
            case Allocated():
                self._live[event.allocation] = event
            case Pinned():
                self._pinned.update(dict.fromkeys(event.blocks, event))
            case Unpinned():
                for block in self._pinned.keys() & event.blocks:
                    if block in self._leases:
                        self._unpinned.setdefault(block, event)
                    else:
                        del self._pinned[block]
            case Held():
                kept["held", event.allocation] = [event]
            case PagedOut():
                kept["paged", event.allocation] = [event]
                self._unfilled.discard(event.allocation)
            case PagedIn():
                kept.get(("paged", event.allocation), [])[1:] = [event]
                self._unfilled.add(event.allocation)
            case SlotCleared():
                kept["cleared", event.allocation] = [event]
                self._steps.pop(event.allocation, None)
            case Returned():
                self._let_go(event.allocation)
            case Released(status=Status.OK):
                self._live.pop(event.allocation, None)
                self._let_go(event.allocation)
                if event.stream is None:  # It waited for the whole device.
                    self._idle(event)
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

    def _filled(self, allocation: int) -> None:
        self._unfilled.discard(allocation)
        self._kept.pop(("paged", allocation), None)

    def _let_go(self, allocation: int) -> None:
        self._kept.pop(("held", allocation), None)
        self._filled(allocation)
        self._kept.pop(("cleared", allocation), None)
        self._steps.pop(allocation, None)

    def _latest_steps(self) -> Iterator[Stepped]:
        """Each batch, cut down to the steps that are still the latest in their slots.

        The rest would bring back sequences that have ended, as owners of slots that have moved on.
        """
        for batch in {batch.seq: batch for batch in self._steps.values()}.values():
            rows = zip(batch.sequences, batch.slots, batch.steps, strict=False)
            if latest := [row for row in rows if self._steps.get(row[1]) is batch]:
                sequences, slots, steps = zip(*latest, strict=True)
                yield replace(batch, sequences=sequences, slots=slots, steps=steps)

    def _idle(self, event: Released | Synchronized) -> None:
        self._kept[("idle",)] = [event]
        self._work.clear()

    def _now(self, stream: int) -> Proofs:
        """What comes before the present end of a stream."""
        return {**self._awaits.get(stream, {}), stream: ()}

    def _learn(self, known: Proofs, news: Proofs, step: Marked | Waited | Synchronized) -> None:
        for stream, earlier in news.items():
            proof = (*earlier, step)
            if proof[0].seq > max(_reach(known, stream), _reach(self._finished, stream)):
                known[stream] = proof

    def _forget_what_is_over(self) -> None:
        live = self._live
        wanted = live.keys() | self._foreign | (self._pinned.keys() - self._unpinned.keys())
        self._work = {
            stream: {
                key: event
                for key, event in work.items()
                if event.seq > _reach(self._finished, stream) and not wanted.isdisjoint(event.uses)
            }
            for stream, work in self._work.items()
        }
        busy = {stream for stream, work in self._work.items() if work}
        streams = busy | {block.stream for block in live.values()}
        for proofs in (self._finished, *self._awaits.values(), *self._marks.values()):
            for stream in proofs.keys() - streams:
                del proofs[stream]
        for mark, proofs in list(self._marks.items()):
            if all(_reach(proofs, stream) <= _reach(self._finished, stream) for stream in proofs):
                del self._marks[mark]
        holders = {block.owner for block in live.values()}
        for key, (*_, last) in list(self._kept.items()):
            match last:
                case OwnerStepped(step=Step.RELEASE) if last.owner not in holders:
                    del self._kept[key]


def _cut_down(by_block: Mapping[int, Pinned | Unpinned]) -> Iterator[Pinned | Unpinned]:
    """Each of these events once, with only the blocks that are still filed under it."""
    for event in {event.seq: event for event in by_block.values()}.values():
        yield replace(event, blocks=tuple(n for n in event.blocks if by_block.get(n) is event))


def _reach(proofs: Proofs, stream: int) -> int:
    return proofs[stream][0].seq if stream in proofs else 0
