"""The gates, over logs on disk."""

import math
import os
from collections.abc import Iterator, Sequence

from trt_async.errors import InvalidInput
from trt_async.events.reader import LogPath, follow, parser_for, read, read_bursts
from trt_async.gates import Report
from trt_async.gates.judging import Judge, RunJudge


def check(path: LogPath, *more: LogPath, last: bool = False) -> Report:
    """Judge every run in one or more logs, or with ``last`` only the latest to start."""
    return hear(Judge(), [path, *more], last=last)


def hear(judge: Judge, paths: Sequence[LogPath], *, last: bool = False) -> Report:
    damage: list[str] = []
    torn = False
    for path in sorted(paths, key=_beginning) if len(paths) > 1 else paths:
        parser = parser_for(path)
        for events in read_bursts(path, parser):
            judge.feed(events)
        damage += parser.damage
        torn |= parser.torn
    runs = [run.report() for run in judge.runs.values()]
    if torn and all(run.ended for run in runs):  # Then the torn line began a run of its own.
        runs.append(RunJudge().report())
    return Report.of(runs[-1:] if last else runs, damage)


def _beginning(path: LogPath) -> float:
    """A shell puts ``log``, ``log.1`` and ``log.10`` in any order but the right one."""
    first = next(read(path), None) if os.path.isfile(path) else None
    return first.timestamp if first else math.inf


def check_as_it_grows(path: LogPath, *, last: bool = False) -> Iterator[Report]:
    """A report each time the reader catches up with new events, until every run has ended.

    A run that has stopped without ending looks, from here, like one that is idle.
    """
    if path == "-":
        raise InvalidInput("following needs a file, not standard input")
    judge, parser, news = Judge(), parser_for(path), False
    for events in follow(path, parser):
        judge.feed(events)
        if events:
            news = True
        elif news:
            news = False
            runs = judge.report(live=True).runs
            runs = runs[-1:] if last else runs
            yield Report.of(runs, parser.damage)
            if all(run.ended for run in runs):
                return
