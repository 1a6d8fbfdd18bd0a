"""Reading a log as it grows."""

import contextlib
import os
import time
from collections.abc import Iterator
from io import FileIO

from trt_async.errors import InvalidLog
from trt_async.events import Event
from trt_async.events.reader import CHUNK, GZIP, LogParser, LogPath, rotated

INTERVAL = 0.1


def follow(path: LogPath, parser: LogParser) -> Iterator[list[Event]]:
    """Events for ever, through rotations. An empty list means "caught up"."""
    try:
        for file in _generations(path):
            if file.read(len(GZIP)) == GZIP:
                raise InvalidLog(f"{parser.name} is gzipped, and cannot be followed")
            file.seek(0)
            while True:
                superseded = _superseded(file, path)  # Asked first, so that no last line is missed.
                while data := file.read(CHUNK):
                    if events := parser.feed(data):
                        yield events
                if superseded:
                    break
                yield []
                time.sleep(INTERVAL)
            if events := parser.next_file():
                yield events
    except OSError as error:
        raise InvalidLog(f"cannot read {parser.name}: {error.strerror or error}") from error


def _superseded(file: FileIO, path: LogPath) -> bool:
    try:
        named = os.stat(path)
    except FileNotFoundError:  # Between the two steps of a rotation.
        return False
    return not os.path.samestat(named, os.fstat(file.fileno())) or named.st_size < file.tell()


def _generations(path: LogPath) -> Iterator[FileIO]:
    """Each file that has had the name, including those that came and went between two looks."""
    file = FileIO(path)
    try:
        while True:
            yield file
            with file as old:  # Kept open, so that no new file can take its inode.
                file = _reopen(path)
                missed = _between(path, os.fstat(old.fileno()), os.fstat(file.fileno()))
            for piece in missed:
                with contextlib.suppress(FileNotFoundError), FileIO(piece) as passed:
                    yield passed
    finally:
        file.close()


def _reopen(path: LogPath) -> FileIO:
    while True:
        try:
            return FileIO(path)
        except FileNotFoundError:
            time.sleep(INTERVAL)


def _between(path: LogPath, first: os.stat_result, last: os.stat_result) -> list[LogPath]:
    pieces: list[LogPath] = []
    if os.path.samestat(first, last):  # Emptied in place.
        return pieces
    for piece in rotated(path).values():
        with contextlib.suppress(FileNotFoundError):  # Deleted to keep the total down.
            found = piece.stat()
            if os.path.samestat(found, last):
                break
            if os.path.samestat(found, first):
                pieces.clear()
            elif piece.suffix != ".gz":
                pieces.append(piece)
    return pieces
