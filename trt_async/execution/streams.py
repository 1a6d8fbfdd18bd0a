"""A stream on record. The call that submits, waits or sees the end is the one that says so."""

from collections import deque
from typing import Literal, NamedTuple

from trt_async.backends.base import Backend, Graph, Stream
from trt_async.events import Marked, Submitted, Synchronized, Waited
from trt_async.owners import Journal

Allocations = tuple[int, ...]


class Mark(NamedTuple):
    """A point on a stream, as the log and as the backend know it."""

    stream: int
    id: int
    event: object


class RecordedStream:
    def __init__(self, raw: Stream, journal: Journal) -> None:
        self.raw = raw
        self.handle = raw.handle
        self.id = journal.stream_id(raw.handle)
        self._emit = journal.emit
        self._marks = journal.counter("mark")

    def submit(
        self, kind: Literal["enqueue", "copy"], uses: Allocations, writes: Allocations
    ) -> Stream:
        """The stream to put this work on. It is on record first, because work that fails half-way
        has still touched the stream."""
        self._emit(Submitted(self.id, kind, uses, writes))
        return self.raw

    def replay(self, graph: Graph, uses: Allocations, writes: Allocations) -> None:
        self.raw.launch(graph)  # All or nothing, so the event can be made while the GPU works.
        self._emit(Submitted(self.id, "replay", uses, writes))

    def mark(self) -> Mark:
        mark = Mark(self.id, next(self._marks), self.raw.mark())
        self._emit(Marked(self.id, mark.id))
        return mark

    def follow(self, mark: Mark) -> None:
        self.raw.follow(mark.event)
        self._emit(Waited(self.id, mark.stream, mark.id))

    def done(self) -> bool:
        if not self.raw.done():
            return False
        self._emit(Synchronized(self.id))
        return True

    def synchronize(self) -> None:
        self.raw.synchronize()
        self._emit(Synchronized(self.id))


class Window:
    """Lets only two of an engine's heavy batches compute at once, first come, first served.

    The GPU shares itself out evenly, so batches that overlap end together, and it would then idle
    while all their lanes were refilled. Here each is launched at once, but behind an earlier one.
    Its inputs are copied outside the window, so they are there when its turn comes. Nothing relies
    on this order for safety, and a race between two lanes only bends it.
    """

    SIZE = 2

    def __init__(self) -> None:
        self._marks: deque[Mark] = deque(maxlen=self.SIZE)

    def replay(
        self, stream: RecordedStream, graph: Graph, uses: Allocations, writes: Allocations
    ) -> None:
        if len(self._marks) == self.SIZE:
            stream.follow(self._marks[0])
        stream.replay(graph, uses, writes)
        self._marks.append(stream.mark())


def mark_foreign(backend: Backend, journal: Journal, handle: int) -> Mark | None:
    """The present end of a stream that others use. None if the host sees that it is idle."""
    stream, event = journal.stream_id(handle), backend.mark(handle)
    if event is None:
        journal.emit(Synchronized(stream))
        return None
    mark = Mark(stream, journal.new_id("mark"), event)
    journal.emit(Marked(stream, mark.id))
    return mark
