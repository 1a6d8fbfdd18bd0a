"""Events in, lines out, on a thread of its own: a slow or full disk costs lines, never time."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from trt_async._worker import Worker
from trt_async.events.logfile import LogFile, LogTarget, Unwritten, unwritable
from trt_async.events.reader import MAX_LINE
from trt_async.events.records import Checkpoint, Event, Gap

__all__ = ["LogTarget", "LogWriter", "encode"]

MAX_BACKLOG = 64 << 20  # Bytes waiting for the disk. Past this, lines are dropped.
PATIENCE = 10.0  # Seconds that opening and closing wait for a disk that does not answer.

_WORTH_WRITING = 1 << 20  # Bytes, after which what was added goes to the disk regardless.
_encoder = msgspec.json.Encoder()


def encode(events: Sequence[Event]) -> bytes:
    return _encoder.encode_lines(events)


class LogWriter:
    """Appends to a file that other processes may share. One thread at a time may call it.

    Lost lines leave a hole in ``seq``, and a ``Gap`` that says why goes to ``emit``.
    """

    def __init__(self, target: LogTarget, emit: Callable[[Event], None]) -> None:
        self._file = LogFile(target)
        self.path = self._file.path
        self._emit = emit
        self._size = self._file.size
        self._opening = 0  # The size of this file's checkpoint.
        self._given = 0  # Only the caller adds to this,
        self._taken = 0  # and only the worker to this, so that their difference needs no lock.
        self._committed = 0  # What had been given at the last commit.
        self._waiting: deque[bytes] = deque()  # The lines for the present file.
        self._answered = False  # The file's displacement has led to a rotation already.
        self._dropping = False
        self._failing = ""
        self._worker = Worker("log")

    @property
    def rotates(self) -> bool:
        return self._file.rotation is not None

    @property
    def full(self) -> bool:
        """Whether it is time to rotate."""
        if (rotation := self._file.rotation) is None:
            return False
        if self._file.displaced and not self._answered:
            return True
        # However large a checkpoint is, the file gets as much again, or little else would fit.
        return self._size >= max(rotation.max_bytes, 2 * self._opening)

    def begin(self, header: Event) -> None:
        """Write a run's first line and wait for it, or close and raise ``InvalidLog``.

        A run that left no line would let the file's older run be taken for it.
        """
        data = encode([header])
        failures: list[OSError] = []

        def write() -> None:
            try:
                self._file.announce(header.run)
                self._file.append(data)
            except OSError as error:
                failures.append(error)

        self._size += len(data)
        self._worker.submit(write)
        if not self._wait():
            self._worker.submit(self._file.close)
            self._worker.stop()
            raise unwritable(self.path, "the disk did not answer")
        if failures:
            self.close()
            raise unwritable(self.path, failures[0].strerror) from failures[0]

    def write(self, events: Sequence[Event]) -> None:
        self.add(events)
        self.commit()

    def add(self, events: Sequence[Event]) -> None:
        """Encode them now, while they are in the CPU's cache. ``commit`` has them written."""
        dropping = self._given - self._taken > MAX_BACKLOG
        if dropping:
            if not self._dropping:
                self._emit(Gap(len(events), "the log's disk is too slow"))
            events = [event for event in events if type(event) is Gap]  # They explain the hole.
        self._dropping = dropping
        if data := self._encode(events):
            if type(events[0]) is Checkpoint:
                self._opening = len(data)
            self._given += len(data)
            self._size += len(data)
            self._waiting.append(data)
            if self._given - self._committed >= _WORTH_WRITING:
                self.commit()

    def commit(self) -> None:
        """Each write costs several hand-overs of the GIL, so call this once for a burst."""
        if self._given > self._committed:
            self._committed = self._given
            self._worker.submit(partial(self._write, self._waiting))

    def rotate(self) -> None:
        self.commit()
        self._size, self._answered, self._waiting = 0, True, deque()
        self._worker.submit(self._rotate)

    def flush(self) -> bool:
        """Wait for the disk, and say whether it answered in time."""
        self._worker.submit(self._file.follow)  # So that ``full`` is up to date afterwards.
        return self._wait()

    def close(self) -> None:
        self._worker.submit(lambda: self._file.close(cut_short=bool(self._failing)))
        if self._wait():
            self._worker.join()
        else:
            self._worker.stop()
            self._emit(Gap(1, "the log's disk did not answer"))

    def _wait(self) -> bool:
        reached = threading.Event()
        self._worker.submit(reached.set)
        return reached.wait(PATIENCE)

    def _encode(self, events: Sequence[Event]) -> bytes:
        """Never a line that the reader would refuse, since it would refuse the whole file."""
        with contextlib.suppress(UnicodeEncodeError):
            data = encode(events)
            if len(data) <= MAX_LINE:
                return data
        if len(events) > 1:
            return b"".join(self._encode([event]) for event in events)
        [event] = events
        if isinstance(event, Checkpoint):  # The file can still be judged with those before it.
            return encode([msgspec.structs.replace(event, carried=(), earlier=None)])
        self._emit(Gap(1, f"a {event.event} event was too long, or not valid Unicode"))
        return b""

    # The rest runs on the worker.

    def _write(self, waiting: deque[bytes]) -> None:
        """It takes later lines too, so the further it falls behind, the fewer writes it needs."""
        if not (data := b"".join([waiting.popleft() for _ in range(len(waiting))])):
            return
        try:
            self._file.append(data)
        except OSError as error:
            lost = error.lines if isinstance(error, Unwritten) else data.count(b"\n")
            if not self._failing:
                self._emit(Gap(lost, f"the log could not be written: {error.strerror}"))
            self._failing = str(error.strerror)
        else:
            if self._failing:  # The first Gap was most likely lost along with the rest.
                self._emit(Gap(1, f"the log is being written again, after: {self._failing}"))
            self._failing = ""
        finally:
            self._taken += len(data)

    def _rotate(self) -> None:
        self._file.rotate()
        # If the name cannot be had, the next try is when the file is full, not at every burst.
        self._answered = self._file.displaced
