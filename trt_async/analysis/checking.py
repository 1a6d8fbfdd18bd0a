"""The gates, over logs on disk."""

import math
import os
from collections.abc import Iterator, Sequence

from trt_async.analysis.following import follow
from trt_async.errors import InvalidInput
from trt_async.events.reader import LogPath, parser_for, read, read_bursts
from trt_async.gates import Report, RunReport, Verdict
from trt_async.gates.judging import Judge, RunJudge


def check(path: LogPath, *more: LogPath, last: bool = False) -> Report:
    """Judge every run in one or more logs, or with ``last`` only the latest to start."""
    return hear(Judge(), [path, *more], last=last)


def hear(judge: Judge, paths: Sequence[LogPath], *, last: bool = False) -> Report:
    """Feed whole logs to a judge. The report has the runs in the order that they began."""
    damage: list[str] = []
    began: dict[str, float] = {}
    torn = False
    for path in _in_order(paths):
        parser = parser_for(path)
        for events in read_bursts(path, parser):
            judge.feed(events)
            if len(began) < len(judge.runs):
                for event in events:
                    began.setdefault(event.run, event.timestamp)
        damage += parser.damage
        torn |= parser.torn
    # Within one file, the order of the lines is surer than the clock.
    names = sorted(began, key=began.__getitem__) if len(paths) > 1 else list(began)
    runs = [judge.runs[name].report() for name in (names[-1:] if last else names)]
    if torn and all(other.run.ended for other in judge.runs.values()):
        runs.append(RunJudge().report())  # Then the torn line began a run of its own.
    return Report.of(runs[-1:] if last else runs, damage)


def _in_order(paths: Sequence[LogPath]) -> Sequence[LogPath]:
    """A shell puts ``log``, ``log.1`` and ``log.10`` in any order but the right one."""
    if len(paths) == 1:
        return paths
    firsts = [(path, next(read(path), None) if os.path.isfile(path) else None) for path in paths]
    began: dict[str, float] = {}
    for _, first in firsts:
        if first:
            began[first.run] = min(first.timestamp, began.get(first.run, math.inf))
    # The clock orders the runs, but it may be set back, so seq orders the files of each.
    firsts.sort(key=lambda it: (began[it[1].run], it[1].seq) if it[1] else (math.inf, 0))
    return [path for path, _ in firsts]


def setting(run: RunReport) -> str:
    """What a run ran on, in a few words."""
    header = run.header
    if header is None:
        return "of unknown origin"
    if header.backend == "dry-run":
        return "dry-run"
    product = "TensorRT-RTX" if header.line == "rtx" else "TensorRT"
    return f"{product} {header.tensorrt} on {header.gpu or 'no GPU'}"


def standing(run: RunReport) -> Verdict:
    """How a run should look. One that passed without answering a request has shown little."""
    unanswered = run.verdict is Verdict.PASSED and not run.requests.answered
    return Verdict.INCONCLUSIVE if unanswered else run.verdict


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
