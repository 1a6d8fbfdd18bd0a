"""Events in, lines out, on a thread of its own: a slow or full disk costs lines, never time."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from trt_async._worker import Worker
from trt_async.errors import InvalidInput, InvalidLog, InvalidType
from trt_async.events.reader import MAX_LINE, rotated
from trt_async.events.records import Checkpoint, Event, Gap

MAX_BACKLOG = 64 << 20  # Bytes waiting for the disk. Past this, lines are dropped.
CLOSE_PATIENCE = 10.0  # Seconds that closing waits for a disk that does not answer.

_encoder = msgspec.json.Encoder()


@dataclass(frozen=True)
class Rotating:
    """A log that moves to ``path.1``, ``path.2``, … each time it passes ``max_bytes``.

    With ``total_bytes``, the oldest of those files are deleted to keep the whole under it.
    """

    path: str | os.PathLike[str]
    max_bytes: int
    total_bytes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_bytes, int) or not isinstance(self.total_bytes, int | None):
            raise InvalidType("max_bytes and total_bytes are whole numbers of bytes")
        if self.max_bytes <= 0:
            raise InvalidInput(f"max_bytes must be positive, got {self.max_bytes}")
        if self.total_bytes is not None and self.total_bytes < 2 * self.max_bytes:
            raise InvalidInput("total_bytes must be at least twice max_bytes")


LogTarget = str | os.PathLike[str] | Rotating


def encode(events: Sequence[Event]) -> bytes:
    return _encoder.encode_lines(events)


class LogWriter:
    """Appends to a file that other processes may share. One thread at a time may call it.

    Lost lines leave a hole in ``seq``, and a ``Gap`` that says why goes to ``emit``.
    """

    def __init__(self, target: LogTarget, emit: Callable[[Event], None]) -> None:
        self._rotation = target if isinstance(target, Rotating) else None
        path = target.path if isinstance(target, Rotating) else target
        if not isinstance(path, str | os.PathLike):
            raise InvalidType(f"the log is a path, got {type(path).__name__}")
        self.path = Path(os.fspath(path).replace("{pid}", str(os.getpid()))).absolute()
        self._emit = emit
        self._claim: int | None = None
        try:
            self._file = self._open()
        except OSError as error:
            raise InvalidLog(f"cannot write the log {self.path}: {error.strerror}") from error
        if self._rotation:
            self._claim_file()
        self._size = os.fstat(self._file).st_size
        self._opening = 0  # The size of this file's checkpoint.
        self._room = 0  # What this file may grow to before the total needs another look.
        self._given = 0  # Only the caller adds to this,
        self._taken = 0  # and only the worker to this, so that their difference needs no lock.
        self._dropping = False
        self._failing = ""
        self._worker = Worker("log")

    @property
    def rotates(self) -> bool:
        return self._rotation is not None

    @property
    def full(self) -> bool:
        # However large a checkpoint is, the file gets as much again, or little else would fit.
        rotation = self._rotation
        return rotation is not None and self._size >= max(rotation.max_bytes, 2 * self._opening)

    def write(self, events: Sequence[Event]) -> None:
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
            self._worker.submit(partial(self._write, data))

    def rotate(self) -> None:
        self._size = 0
        self._worker.submit(self._rotate)

    def flush(self) -> bool:
        """Wait for the disk, and say whether it answered in time."""
        reached = threading.Event()
        self._worker.submit(reached.set)
        return reached.wait(CLOSE_PATIENCE)

    def close(self) -> None:
        self._worker.submit(self._close)
        if self.flush():
            self._worker.join()
        else:
            self._worker.stop()
            self._emit(Gap(1, "the log's disk did not answer"))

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
            return encode([msgspec.structs.replace(event, carried=())])
        self._emit(Gap(1, f"a {event.event} event was too long, or not valid Unicode"))
        return b""

    def _open(self) -> int:
        return os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)

    def _claim_file(self) -> None:
        import fcntl  # Not at the top: logs are also read on Windows.

        try:
            lock = self.path.with_name(f".{self.path.name}.lock")
            self._claim = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o666)
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._close()
            raise InvalidLog(
                f"cannot take {self.path} for rotation ({error.strerror}). A rotating log "
                "belongs to one process: put {pid} in its name."
            ) from error

    # The rest runs on the worker.

    def _write(self, data: bytes) -> None:
        unwritten = memoryview(data)
        try:
            with _locked(self._file):
                size = os.fstat(self._file).st_size
                if size + len(data) >= self._room:
                    self._make_room(size + len(data) + 1)
                if size and os.pread(self._file, 1, size - 1) != b"\n":
                    os.write(self._file, b"\n")  # End a torn line, ours or a killed writer's.
                while unwritten:
                    unwritten = unwritten[os.write(self._file, unwritten) :]
        except OSError as error:
            lost = bytes(unwritten).count(b"\n")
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
        # If any of this fails, the run goes on whole in the file that it has.
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):  # Somebody has taken it away.
                self.path.rename(f"{self.path}.{max(rotated(self.path), default=0) + 1}")
            full, self._file, self._room = self._file, self._open(), 0
            os.close(full)

    def _make_room(self, size: int) -> None:
        """Delete the oldest files, until this one can reach ``size`` within the total."""
        if self._rotation is None or self._rotation.total_bytes is None:
            return
        left = self._room = self._rotation.total_bytes
        for piece in reversed(rotated(self.path).values()):
            with contextlib.suppress(OSError):
                left -= piece.stat().st_size
                if left < size:
                    piece.unlink()
                else:
                    self._room = left

    def _close(self) -> None:
        for descriptor in (self._file, self._claim):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """Keep other writers out between the look at the last byte and the end of a short write."""
    import fcntl

    with contextlib.suppress(OSError):  # Some file systems have no locks; appending still works.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
