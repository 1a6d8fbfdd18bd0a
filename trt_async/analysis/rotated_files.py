"""Finds the files into which rotation has cut a run, and puts files in order."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from trt_async.errors import InvalidLog
from trt_async.events import Checkpoint, Event
from trt_async.events.reader import LogPath, parser_for, read, read_bursts, rotated

#: Some files, each with its first event. A pipe has none, since it can be read only once.
Firsts = dict[LogPath, Event | None]


def firsts_of(paths: Sequence[LogPath]) -> Firsts:
    return {path: _first_of(path) for path in paths}


def _first_of(path: LogPath) -> Event | None:
    return next(read(path), None) if path != "-" and os.path.isfile(path) else None


def earlier_files(path: LogPath, first: Event) -> Firsts:
    """The numbered files beside a log that lead up to its first event, as far back as they go."""
    if first.seq == 1:
        return {}
    pieces = list(_numbered(path))
    if not isinstance(first, Checkpoint):  # Another program moved them, and may count downwards.
        return {piece: event for _, piece, event in pieces if event.run == first.run}
    found: Firsts = {}
    earliest, expected = first, None
    for number, piece, event in reversed(pieces):
        own = event.run == first.run
        if event.seq >= earliest.seq if own else event.timestamp > earliest.timestamp:
            continue
        # A checkpoint with a summary says more than the same record would after a hole.
        if expected not in (None, number):
            break
        if not own or event.seq == 1:  # After a restart, a run begins in another's last file.
            return found | {piece: event}
        if not isinstance(event, Checkpoint):  # What came before it was moved from outside.
            break
        found[piece], earliest, expected = event, event, number - 1
    return found


def _numbered(path: LogPath) -> Iterator[tuple[int, LogPath, Event]]:
    for number, piece in rotated(os.path.realpath(path).removesuffix(".gz")).items():
        with suppress(InvalidLog):  # It has just been deleted, or it is no log.
            if event := _first_of(piece):
                yield number, piece, event


def in_order(firsts: Firsts) -> list[LogPath]:
    """A shell puts ``log``, ``log.1`` and ``log.10`` in any order but the right one."""
    began: dict[str, float] = {}
    for first in filter(None, firsts.values()):
        began[first.run] = min(first.timestamp, began.get(first.run, math.inf))

    # The clock orders the runs, but it may be set back, so seq orders the files of each.
    def place(path: LogPath) -> tuple[float, int]:
        return (began[first.run], first.seq) if (first := firsts[path]) else (math.inf, 0)

    return sorted(firsts, key=place)


def events_of(runs: Collection[str], piece: LogPath, damage: list[str]) -> Iterator[list[Event]]:
    """What a file that nobody named has of these runs. Whatever cannot be read leaves a hole."""
    parser = parser_for(piece)
    try:
        for events in read_bursts(piece, parser):
            yield [event for event in events if event.run in runs]
    except InvalidLog as error:
        damage.append(str(error))
    damage += parser.damage
