"""A stream on record. The call that submits, waits or sees the end is the one that says so."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from trt_async.backends.base import Graph, Stream
from trt_async.events import Marked, Submitted, Synchronized, Waited
from trt_async.owners import Journal

Allocations = tuple[int, ...]


class Mark(NamedTuple):
    """A point on a stream. Its CUDA event may be recorded again, which only moves it later."""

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
        self,
        kind: Literal["enqueue", "copy"],
        uses: Allocations,
        writes: Allocations,
        work: Callable[[], None],
    ) -> None:
        # On record first: work that fails half-way has still touched the stream.
        self._emit(Submitted(self.id, kind, uses, writes))
        work()

    def replay(self, graph: Graph, uses: Allocations, writes: Allocations) -> None:
        self.raw.launch(graph)  # All or nothing, so the event can be made while the GPU works.
        self._emit(Submitted(self.id, "replay", uses, writes))

    def wait(self, other: "RecordedStream") -> None:
        self.raw.wait(other.raw)
        self._emit(Waited(self.id, other.id))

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
    """Keeps only two of an engine's large batches on the GPU at once, first come, first served.

    The GPU shares itself out evenly, so jobs that overlap end together, and it would then idle
    while all their lanes were refilled. Here each is launched at once, but behind an earlier one.
    Its copies are outside the window, so its inputs are there when its turn comes.
    Nothing relies on that order for safety, and races only bend it.
    """

    SIZE = 2

    def __init__(self) -> None:
        self._marks: deque[Mark] = deque(maxlen=self.SIZE)

    @contextmanager
    def turn(self, stream: RecordedStream) -> Iterator[None]:
        if len(self._marks) == self._marks.maxlen:
            stream.follow(self._marks[0])
        yield
        self._marks.append(stream.mark())
