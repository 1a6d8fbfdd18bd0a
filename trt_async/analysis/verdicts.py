"""The gates, over logs on disk."""

import os
from collections.abc import Iterator, Sequence

from trt_async.analysis.follower import follow
from trt_async.analysis.rotated_files import Firsts, earlier_files, events_of, firsts_of, in_order
from trt_async.errors import InvalidInput
from trt_async.events.presence import has_stopped
from trt_async.events.reader import LogPath, parser_for, read_bursts
from trt_async.gates import Report, RunReport, Verdict
from trt_async.gates.judges import Judge, RunJudge


def check(path: LogPath, *more: LogPath, last: bool = False) -> Report:
    """Judge every run in one or more logs, or with ``last`` only the latest to start."""
    return judge_logs(Judge(), [path, *more], last=last)


def judge_logs(judge: Judge, paths: Sequence[LogPath], *, last: bool = False) -> Report:
    """Feed whole logs to a judge, each with what rotation has moved out of it.

    The report has the runs in the order that they began.
    """
    parsers = {path: parser_for(path) for path in paths}
    named = firsts_of(paths)
    continued = {first.run for first in named.values() if first}
    files = _with_earlier_files(named)
    damage: list[str] = []
    began: dict[str, float] = {}
    for path in in_order(files):
        parser = parsers.get(path)
        for events in read_bursts(path, parser) if parser else events_of(continued, path, damage):
            judge.feed(events)
            if len(began) < len(judge.runs):
                for event in events:
                    began.setdefault(event.run, event.timestamp)
        damage += parser.damage if parser else ()
    torn = any(parser.torn for parser in parsers.values())
    # Within one file, the order of the lines is surer than the clock.
    names = sorted(began, key=began.__getitem__) if len(paths) > 1 else list(began)
    runs = [judge.runs[name].report() for name in (names[-1:] if last else names)]
    if torn and all(other.run.ended for other in judge.runs.values()):
        runs.append(RunJudge().report())  # Then the torn line began a run of its own.
    return Report.of(runs[-1:] if last else runs, damage)


def _with_earlier_files(named: Firsts) -> Firsts:
    files, known = dict(named), set(map(os.path.realpath, named))
    for path, first in named.items():
        for piece, event in earlier_files(path, first).items() if first else ():
            if os.path.realpath(piece) not in known:
                files[piece] = event
    return files


def setting(run: RunReport) -> str:
    """What a run ran on, in a few words."""
    header = run.header
    if header is None:
        return "of unknown origin"
    if header.backend == "dry-run":
        return "dry-run"
    product = "TensorRT-RTX" if header.line == "rtx" else "TensorRT"
    return f"{product} {header.tensorrt} on {header.gpu or 'no GPU'}"


def shown_verdict(run: RunReport) -> Verdict:
    """How a run should look. One that passed without answering a request has shown little."""
    unanswered = run.verdict is Verdict.PASSED and not run.requests.answered
    return Verdict.INCONCLUSIVE if unanswered else run.verdict


def check_as_it_grows(path: LogPath, *, last: bool = False) -> Iterator[Report]:
    """A report each time the reader catches up with new events, until every run is over.

    A run whose process has died is over too, and is judged as ``check`` would judge it.
    """
    if path == "-":
        raise InvalidInput("following needs a file, not standard input")
    judge, parser, news = Judge(), parser_for(path), False
    damage: list[str] = []
    stopped: set[str] = set()  # These had stopped before the latest read, so it has all of them.
    for events in follow(path, parser):
        if events and not judge.runs:  # The file is open by now, so a rotation cannot lose any.
            for piece in in_order(earlier_files(path, events[0])):
                for earlier in events_of({events[0].run}, piece, damage):
                    judge.feed(earlier)
        judge.feed(events)
        if events:
            news = True
            continue
        judges = dict(list(judge.runs.items())[-1:] if last else judge.runs)
        going = [name for name, each in judges.items() if not (each.run.ended or name in stopped)]
        if news:
            runs = [each.report(live=name not in stopped) for name, each in judges.items()]
            yield Report.of(runs, [*damage, *parser.damage])
            if not going:
                return
        stopped |= (found := {name for name in going if has_stopped(path, name)})
        news = bool(found)
