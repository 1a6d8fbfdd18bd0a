"""The output allocator gate."""

import math
from collections.abc import Mapping

from trt_async.events import (
    Allocated,
    Collected,
    Expecting,
    Interface,
    OutputRequested,
    RunEnded,
    Status,
)
from trt_async.gates.lifecycle import Lifecycle
from trt_async.gates.results import NOWHERE, Place, Result
from trt_async.gates.run import Handlers, Run


class OutputGate:
    def __init__(self, run: Run, lifecycle: Lifecycle, live: Mapping[int, Allocated]) -> None:
        self._live = live
        self._run = run
        self._lifecycle = lifecycle
        #: For each open enqueue, by owner and request: its start, and the shapes still owed.
        self._open: dict[tuple[int, int], tuple[int, set[str]]] = {}
        self._holders: dict[tuple[int, str], OutputRequested] = {}  # By owner and tensor.
        self._used = False

    def handlers(self) -> Handlers:
        return {
            Expecting: self._expecting,
            OutputRequested: self._requested,
            Collected: self._collected,
            RunEnded: self._ended,
        }

    def result(self) -> Result:
        called = self._lifecycle.callbacks[Interface.OUTPUT_ALLOCATOR] > 0
        unseen = [] if self._used else ["shape-notified", "exclusive"]  # These need an enqueue.
        return self._run.conclude("output", used=self._used or called, called=called, unseen=unseen)

    def _expecting(self, event: Expecting) -> None:
        life = self._lifecycle.owners.get(event.owner)
        if life and life.interface is Interface.OUTPUT_ALLOCATOR:
            self._used = True
            self._open[event.owner, event.request] = (event.seq, set(event.tensors))

    def _requested(self, event: OutputRequested) -> None:
        self._lifecycle.called(event)
        enqueue = self._open.get((event.owner, event.request))
        if event.kind == "notify":
            self._check_shape(event)
            if enqueue:
                enqueue[1].discard(event.tensor)
        elif event.status is Status.OK and enqueue:
            # A larger buffer is no better: to make it, the owner freed the one that was held.
            holder = self._holders.get((event.owner, event.tensor), event)
            self._holders[event.owner, event.tensor] = event
            if holder.request != event.request:
                shared = (
                    f"request {event.request} was given the buffer of {event.tensor!r} "
                    f"while request {holder.request} held it"
                )
                self._run.find(
                    "output",
                    "exclusive",
                    shared,
                    holder.seq,
                    event.seq,
                    absence=True,
                    place=self._place(event),
                )

    def _check_shape(self, event: OutputRequested) -> None:
        told = f"output {event.tensor!r} has the shape {event.shape[:9]}"
        if len(event.shape) > 8 or any(axis < 0 for axis in event.shape):
            self._run.find("output", "shape-valid", told, event.seq, place=self._place(event))
        elif event.status is Status.OK:
            size = math.prod(event.shape) * event.itemsize
            if size > event.capacity:
                small = f"{told}, which needs {size:,} bytes, in a buffer of {event.capacity:,}"
                self._run.find("output", "shape-fits", small, event.seq, place=self._place(event))

    def _place(self, event: OutputRequested) -> Place:
        block = self._live.get(event.allocation)
        return (self._run.names.place_of(block) if block else NOWHERE)._replace(
            request=event.request
        )

    def _collected(self, event: Collected) -> None:
        key = (event.owner, event.request)
        if key not in self._open:
            return
        if event.status is Status.OK:
            self._find_owed(key, event.seq)
        del self._open[key]
        for buffer, holder in list(self._holders.items()):
            if (holder.owner, holder.request) == key:
                del self._holders[buffer]

    def _ended(self, event: RunEnded) -> None:
        for key in self._open:
            self._find_owed(key, event.seq)

    def _find_owed(self, key: tuple[int, int], seq: int) -> None:
        start, owed = self._open[key]
        for tensor in sorted(owed):
            never = f"request {key[1]} was never told the shape of {tensor!r}"
            self._run.find(
                "output",
                "shape-notified",
                never,
                start,
                seq,
                absence=True,
                place=Place(request=key[1]),
            )
