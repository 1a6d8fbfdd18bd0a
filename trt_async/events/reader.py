"""Bytes in, events out. The parser does no I/O; ``read_bursts`` feeds it."""

import codecs
import glob
import gzip
import itertools
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast

import msgspec

from trt_async.errors import InvalidLog, InvalidType
from trt_async.events.records import FORMAT, AnyEvent, Checkpoint, Event, RunStarted

MAX_LINE = 16 << 20
MAX_DEPTH = 64
CHUNK = 1 << 16  # Small enough that a chunk's events are still in the cache when folded.
GZIP = b"\x1f\x8b"
OPENING = b'{"event":"trt.'

LogPath = str | os.PathLike[str]

_NAMED_DAMAGE = 20
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError)

_BRACES_AS_BRACKETS = bytes.maketrans(b"{", b"[")
_ALL_BUT_OPENERS = bytes(set(range(256)) - set(b"[{\n"))
_ALL_BUT_NESTING = bytes(set(range(256)) - set(b"[]{}"))
_ESCAPE = re.compile(rb"\\.")
_PIECE_NUMBER = re.compile(r"[1-9][0-9]{0,6}")  # Eight digits or more are somebody's date.


def _may_nest_deeply(lines: bytes) -> bool:
    return b"[" * (MAX_DEPTH + 1) in lines.translate(_BRACES_AS_BRACKETS, _ALL_BUT_OPENERS)


def _nests_deeply(line: bytes) -> bool:
    outside_strings = b"".join(_ESCAPE.sub(b"", line).split(b'"')[::2])
    steps = (1 if c in b"[{" else -1 for c in outside_strings.translate(None, _ALL_BUT_NESTING))
    return any(depth > MAX_DEPTH for depth in itertools.accumulate(steps))


class LogParser:
    """Skips other programs' lines, and notes our own damaged ones by number."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.damage: list[str] = []
        self.torn = False  # The file stops in the middle of something.
        self._damaged = 0
        self._lines = 0
        self._rest = bytearray()
        self._latest: Event | None = None
        self._stranger = 0  # The number of a line that was skipped since then.

    def feed(self, data: bytes) -> list[Event]:
        """Return the events of the lines that ``data`` completes."""
        head, newline, tail = data.rpartition(b"\n")
        unfinished = len(self._rest) + (data.find(b"\n") if newline else len(data))
        if unfinished > MAX_LINE:
            raise InvalidLog(f"{self._where(1)} is longer than the limit of {MAX_LINE:,} bytes")
        if not newline:
            self._rest += data
            return []
        lines, self._rest = bytes(self._rest) + head, bytearray(tail)
        count = lines.count(b"\n") + 1
        events = self._parse_all(lines, count) or list(self._parse_each(lines))
        self._lines += count
        return events

    def finish(self) -> list[Event]:
        """Parse a last line that has no newline, and refuse a file that was no log."""
        last, damaged = bytes(self._rest), self._damaged
        if not (last or self._lines or damaged):
            raise InvalidLog(f"{self.name} is empty")
        events = self.feed(b"\n")
        if last and OPENING.startswith(last) and self._damaged == damaged:
            self.note(f"{self._where(0)} is cut short")
        self.torn = not events and self._damaged > damaged
        if self._latest is None and not self.torn:
            raise InvalidLog(
                self.damage[0]
                if self.damage
                else f"{self.name} is not a trt_async log: no line of it is a trt.* event "
                "in UTF-8 JSON"
            )
        return events

    def next_file(self) -> list[Event]:
        """End the last line, and count from 1 again."""
        events = self.feed(b"\n")
        self._lines = self._stranger = 0
        return events

    def note(self, damage: str) -> None:
        self._damaged += 1
        if self._damaged <= _NAMED_DAMAGE:
            self.damage.append(damage)
        else:
            self.damage[_NAMED_DAMAGE:] = [
                f"{self.name} has {self._damaged - _NAMED_DAMAGE:,} more damaged lines"
            ]

    def _parse_all(self, lines: bytes, count: int) -> list[Event] | None:
        """The fast way, for a stretch in which every line is one sound event."""
        if self._stranger or _may_nest_deeply(lines):
            return None
        try:
            events = _decoder.decode_lines(lines)
        except (*_MALFORMED, RecursionError):
            return None
        if len(events) != count:  # To msgspec, a newline is white space like any other.
            return None
        for event in events:
            if not event.seq or type(event) is RunStarted or type(event) is Checkpoint:
                return None
        self._latest = events[-1]
        return events

    def _parse_each(self, lines: bytes) -> Iterator[Event]:
        for number, line in enumerate(lines.split(b"\n"), 1):
            if not line or line.isspace():
                continue
            damaged, latest = self._damaged, self._latest
            event = self._parse(line, number)
            if event is None:
                self._stranger = self._lines + number if self._damaged == damaged else 0
                continue
            # A line of ours that is damaged past recognition is known by the hole it leaves.
            if self._stranger and latest and (latest.run, latest.seq + 2) == (event.run, event.seq):
                where = self._where(self._stranger - self._lines)
                self.note(f"{where} is damaged: it stands where event {event.seq - 1:,} should")
            self._latest, self._stranger = event, 0
            yield event

    def _parse(self, line: bytes, number: int) -> Event | None:
        if b'"trt.' not in line:
            return None
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line.startswith(b"{"):
            return None
        if _may_nest_deeply(line) and _nests_deeply(line):
            raise InvalidLog(f"{self._where(number)} nests deeper than the limit of {MAX_DEPTH}")
        try:
            event = _decoder.decode(line)
        except _MALFORMED as error:
            if self._is_ours(line, number):
                self.note(f"{self._where(number)} is damaged: {str(error)[:200]}")
            return None
        if not event.seq:  # An application's own copy of an event, from structlog.
            return None
        self._check_format(getattr(event, "format", FORMAT), number)
        return event

    def _is_ours(self, line: bytes, number: int) -> bool:
        try:
            fields: dict[str, Any] = msgspec.json.decode(line)
        except _MALFORMED:
            return True
        if not str(fields.get("event")).startswith("trt.") or "seq" not in fields:
            return False
        self._check_format(fields.get("format"), number)
        return True

    def _check_format(self, found: object, number: int) -> None:
        if isinstance(found, int) and found > FORMAT:
            raise InvalidLog(
                f"{self._where(number)} is in log format {found}, and this release reads up to "
                f"{FORMAT}. Upgrade trt-async."
            )

    def _where(self, number: int) -> str:
        return f"{self.name}, line {self._lines + number}"


def parser_for(path: LogPath) -> LogParser:
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"a log is a path, got {type(path).__name__}")
    name = os.fsencode(path).decode(errors="replace")
    return LogParser("standard input" if path == "-" else name)


def read_bursts(path: LogPath, parser: LogParser) -> Iterator[list[Event]]:
    """The events of a plain or gzipped file, or of standard input for ``"-"``, some at a time."""
    cut = False
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            zipped = raw.peek(2).startswith(GZIP)
            file = cast(BufferedIOBase, stack.enter_context(gzip.open(raw)) if zipped else raw)
            while data := file.read1(CHUNK):
                yield parser.feed(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        parser.note(f"{parser.name} is damaged: {error}")
        cut = True
    except OSError as error:
        raise InvalidLog(f"cannot read {parser.name}: {error.strerror}") from error
    yield parser.finish()
    parser.torn |= cut


def read(path: LogPath) -> Iterator[Event]:
    """Every event in a log, in the file's order and in constant memory."""
    return itertools.chain.from_iterable(read_bursts(path, parser_for(path)))


def rotated(path: LogPath) -> dict[int, Path]:
    """The files that a log has left behind, oldest first and by number, gzipped or not."""
    path = Path(path)
    numbers = {
        piece: piece.name[len(path.name) + 1 :].removesuffix(".gz")
        for piece in path.parent.glob(f"{glob.escape(path.name)}.*")
    }
    return dict(
        sorted((int(n), piece) for piece, n in numbers.items() if _PIECE_NUMBER.fullmatch(n))
    )
