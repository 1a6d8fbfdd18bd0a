"""Happens-before over CUDA streams.

An operation is named by its stream and the ``seq`` of its event. It is before what is submitted
now if they share a stream, if the host has since seen its stream finish, or if a chain of waits
leads from it.
"""

from trt_async.events import Marked, Synchronized, Waited

#: For each stream, a seq. It is a vector clock.
Clock = dict[int, int]

#: Marks are made for a wait that follows soon. A wait for one that is older than this many, and
#: so forgotten, is taken to order nothing.
REMEMBERED_MARKS = 4096


class Order:
    def __init__(self) -> None:
        self._finished: Clock = {}  # The host has seen each stream pass this seq,
        self._all_finished = 0  # and every stream pass this one.
        self._awaits: dict[int, Clock] = {}  # What each stream is queued behind.
        self._marks: dict[int, Clock] = {}  # What comes before each mark.

    def synchronized(self, event: Synchronized) -> None:
        stream = event.stream
        if stream is None:
            self.device_synchronized(event.seq)
            return
        self._finished[stream] = event.seq
        if stream in self._awaits:
            _advance(self._finished, self._awaits.pop(stream))

    def marked(self, event: Marked) -> None:
        self._marks[event.mark] = self._clock(event.stream, event.seq)
        if len(self._marks) > 2 * REMEMBERED_MARKS:
            self._marks = dict(list(self._marks.items())[-REMEMBERED_MARKS:])

    def waited(self, event: Waited) -> None:
        before = self._marks.get(event.mark, {}) if event.mark else self._clock(event.on, event.seq)
        _advance(self._awaits.setdefault(event.stream, {}), before)

    def device_synchronized(self, seq: int) -> None:
        self._all_finished = seq
        self._awaits.clear()

    def finished(self, stream: int | None, seq: int) -> bool:
        return stream is None or seq <= max(self._all_finished, self._finished.get(stream, 0))

    def precedes(self, stream: int | None, seq: int, later: int) -> bool:
        """Is that operation before whatever goes on the stream ``later`` now?"""
        if stream is None or stream == later or self.finished(stream, seq):
            return True
        return seq <= self._awaits.get(later, {}).get(stream, 0)

    def _clock(self, stream: int, seq: int) -> Clock:
        return {**self._awaits.get(stream, {}), stream: seq}


def _advance(clock: Clock, other: Clock) -> None:
    for stream, seq in other.items():
        clock[stream] = max(clock.get(stream, 0), seq)
