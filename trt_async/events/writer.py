"""Events in, lines out, on a thread of its own: a slow or full disk costs lines, never time."""

import contextlib
import glob
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from trt_async._worker import Worker
from trt_async.errors import InvalidInput, InvalidLog
from trt_async.events.records import Event, Gap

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
        name = os.fspath(target.path if isinstance(target, Rotating) else target)
        self.path = Path(name.replace("{pid}", str(os.getpid()))).absolute()
        self._emit = emit
        self._claim: int | None = None
        try:
            self._file = self._open()
        except OSError as error:
            raise InvalidLog(f"cannot write the log {self.path}: {error.strerror}") from error
        if self._rotation:
            self._claim_file()
        self._size = os.fstat(self._file).st_size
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
        return self._rotation is not None and self._size >= self._rotation.max_bytes

    def write(self, events: Sequence[Event]) -> None:
        data = encode(events)
        dropping = self._given - self._taken > MAX_BACKLOG
        if not dropping:
            self._given += len(data)
            self._size += len(data)
            self._worker.submit(partial(self._write, data))
        elif not self._dropping:
            self._emit(Gap(len(events), "the log's disk is too slow"))
        self._dropping = dropping

    def rotate(self) -> None:
        self._size = 0
        self._worker.submit(self._rotate)

    def flush(self) -> None:
        reached = threading.Event()
        self._worker.submit(reached.set)
        reached.wait(CLOSE_PATIENCE)

    def close(self) -> None:
        self._worker.submit(self._close)
        self.flush()
        if self._taken == self._given:
            self._worker.join()
        else:
            self._worker.stop()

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
        assert self._rotation is not None
        # If any of this fails, the run goes on whole in the file that it has.
        with contextlib.suppress(OSError):
            pieces = _pieces(self.path)
            number = max(pieces, default=0) + 1
            pieces[number] = self.path.rename(f"{self.path}.{number}")
            full, self._file = self._file, self._open()
            os.close(full)
            if (room := self._rotation.total_bytes) is not None:
                room -= self._rotation.max_bytes
                for _, piece in sorted(pieces.items(), reverse=True):
                    room -= piece.stat().st_size
                    if room < 0:
                        piece.unlink()

    def _close(self) -> None:
        for descriptor in (self._file, self._claim):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)


def _pieces(path: Path) -> dict[int, Path]:
    """The rotated files by number, those that have since been gzipped among them."""
    numbers = {
        piece: piece.name[len(path.name) + 1 :].removesuffix(".gz")
        for piece in path.parent.glob(f"{glob.escape(path.name)}.*")
    }
    return {int(number): piece for piece, number in numbers.items() if number.isdecimal()}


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
