"""Happens-before over CUDA streams.

An operation is named by its stream and the ``seq`` of its event. It is before what is submitted
now if they share a stream, if the host has since seen its stream finish, or if a chain of waits
leads from it.
"""

from collections.abc import Iterator

from trt_async.events import Synchronized, Waited


class Order:
    def __init__(self) -> None:
        #: For each stream, the unfinished work: the latest seq for each set of allocations.
        self.pending: dict[int, dict[tuple[int, ...], int]] = {}
        self._finished: dict[int, int] = {}  # The host has seen each stream pass this seq,
        self._all_finished = 0  # and every stream pass this one.
        self._awaits: dict[int, dict[int, int]] = {}  # What each stream is queued behind.

    def synchronized(self, event: Synchronized) -> None:
        stream = event.stream
        self._finished[stream] = event.seq
        self.pending.pop(stream, None)
        if stream in self._awaits:
            _advance(self._finished, self._awaits.pop(stream))

    def waited(self, event: Waited) -> None:
        awaits = self._awaits.setdefault(event.stream, {})
        _advance(awaits, {**self._awaits.get(event.on, {}), event.on: event.seq})

    def device_synchronized(self, seq: int) -> None:
        self._all_finished = seq
        self.pending.clear()
        self._awaits.clear()

    def finished(self, stream: int | None, seq: int) -> bool:
        return stream is None or seq <= max(self._all_finished, self._finished.get(stream, 0))

    def precedes(self, stream: int | None, seq: int, later: int) -> bool:
        """Is that operation before whatever goes on the stream ``later`` now?"""
        if stream is None or stream == later or self.finished(stream, seq):
            return True
        return seq <= self._awaits.get(later, {}).get(stream, 0)

    def users(self, allocation: int) -> Iterator[tuple[int, int]]:
        """The stream and seq of work that uses an allocation, and may not have finished."""
        for stream, work in self.pending.items():
            yield from ((stream, seq) for uses, seq in work.items() if allocation in uses)


def _advance(clock: dict[int, int], other: dict[int, int]) -> None:
    for stream, seq in other.items():
        clock[stream] = max(clock.get(stream, 0), seq)
