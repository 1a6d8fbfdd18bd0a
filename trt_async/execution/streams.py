"""A stream on record. The call that submits, waits or sees the end is the one that says so."""

from typing import Literal

from trt_async.backends.base import Backend, Stream
from trt_async.events import Marked, Submitted, Synchronized, Waited
from trt_async.owners import Journal
from trt_async.tensors.call import Mark

Allocations = tuple[int, ...]


class RecordedStream:
    def __init__(self, raw: Stream, journal: Journal) -> None:
        self.raw = raw
        self.handle = raw.handle
        self.id = journal.stream_id(raw.handle)
        self._emit = journal.emit
        self._marks = journal.counter("mark")

    def submit(
        self, kind: Literal["replay", "enqueue", "copy"], uses: Allocations, writes: Allocations
    ) -> Stream:
        """The stream to put this work on. It is on record first, because work that fails half-way
        has still touched the stream."""
        self._emit(Submitted(self.id, kind, uses, writes))
        return self.raw

    def mark(self) -> Mark:
        mark = Mark(self.id, next(self._marks), self.raw.mark())
        self._emit(Marked(self.id, mark.id))
        return mark

    def follow(self, mark: Mark) -> None:
        self.raw.follow(mark.event)
        self._emit(Waited(self.id, mark.stream, mark.id))

    def confirm(self) -> None:
        """Call this on having seen that it is done. It raises any error that its work has met."""
        self._emit(Synchronized(self.id))
        self.raw.check()

    def synchronize(self) -> None:
        self.raw.wait()
        self.confirm()


def mark_foreign(backend: Backend, journal: Journal, handle: int) -> Mark | None:
    """The present end of a stream that others use. None if the host sees that it is idle."""
    stream, event = journal.stream_id(handle), backend.mark(handle)
    if event is None:
        journal.emit(Synchronized(stream))
        return None
    mark = Mark(stream, journal.new_id("mark"), event)
    journal.emit(Marked(stream, mark.id))
    return mark
