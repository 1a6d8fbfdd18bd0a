"""Why the slowest requests in a log were slow, in one pass over it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from trt_async.analysis.explanation import Explanation, SlowGroup, SlowRequest
from trt_async.analysis.measures import clip, counted
from trt_async.analysis.pipelines import Served
from trt_async.analysis.slow_pipelines import PipelineGroup, SlowPipeline
from trt_async.analysis.tail import Tail
from trt_async.analysis.timing import Timing
from trt_async.analysis.verdicts import judge_logs
from trt_async.errors import InvalidInput
from trt_async.events import RunEnded
from trt_async.events.reader import LogPath
from trt_async.gates import Report, RunReport
from trt_async.gates.judges import Judge, RunJudge

_UNSPLIT = (
    "so time on a lane is undivided. Compiling, memory, copying, the GPU and the event loop cannot "
    "be told apart, and time in the queue may include some of them."
)


def explain(
    path: LogPath,
    *more: LogPath,
    request: int | None = None,
    run: str | None = None,
    last: bool = False,
) -> Explanation:
    """Explain the slowest 1% of the answered requests in one or more logs, or one ``request``.

    ``run`` keeps to the run of that id, and ``last`` to the latest to start.
    """
    timings: defaultdict[str, Timing] = defaultdict(lambda: Timing(request))

    def new_judge(name: str) -> RunJudge:
        if run not in (None, name):
            return RunJudge(gates=False)
        timing = timings[name]
        return RunJudge({**timing.handlers(), RunEnded: lambda _: timing.finish()}, gates=False)

    if run is not None and last:
        raise InvalidInput("choose either a run by its id or the last run, not both")
    judge = Judge(new_judge)
    report = judge_logs(judge, [path, *more], last=last)
    runs = [each for each in report.runs if each.run in timings]
    if run is not None and not runs:
        raise InvalidInput(f"the log has no run {run}")
    counts = Report.of(runs).requests
    if not counts.total:
        raise InvalidInput("no request ends in this log, so there is nothing to explain")
    chosen = [timings[each.run] for each in runs]
    tails: defaultdict[str, list[Tail]] = defaultdict(list)
    served: defaultdict[str, list[Served]] = defaultdict(list)
    for timing in chosen:
        timing.finish()
        for model, requests in timing.pipelines.models.items() if request is None else ():
            served[model].append(requests)
        for engine, tail in timing.tails.items():
            tails[engine].append(tail)

    engines = {engine: Tail.of(each) for engine, each in tails.items()}
    pipelines = {model: PipelineGroup.of(model, each) for model, each in served.items()}
    matches = [SlowPipeline.of(it) for timing in chosen if (it := timing.pipelines.found)]
    matches.sort(key=lambda match: -match.seconds)
    if request is None or (matches and not any(timing.found for timing in chosen)):
        group = SlowGroup.of(Tail.of(engines.values()))
    else:
        group = _matches(request, chosen, runs)
    if request is not None:
        runs = [it for it in runs if timings[it.run].found or timings[it.run].pipelines.found]
    if not group.count and (instead := [*matches, *pipelines.values()]):
        first = instead[0]
        group = replace(group, summary=first.summary, evidence=first.evidence, remedy=first.remedy)
    unknown: list[str] = []
    for each in runs:
        unknown += doubts(each, timings[each.run])
        limits = (*judge.runs[each.run].run.doubts, *each.notes)
        unknown += [f"Run {clip(each.run) or '?'}: {clip(limit)}." for limit in limits]
    if request is not None and len(runs) > 1:
        unknown.insert(0, f"{len(runs):,} runs have a request {request}. Choose one with --run.")
    return Explanation(
        **asdict(group),
        engines={engine: SlowGroup.of(tail) for engine, tail in engines.items()},
        requests=counts,
        unanswered={
            reason: n
            for timing in chosen
            for reason, n in (timing.examples | timing.pipelines.examples).items()
        },
        runs=[each.run for each in runs],
        unknown=[*dict.fromkeys(unknown), *report.damage],
        pipelines=pipelines,
        matches=matches,
        crashes=[
            clip(it.message, 600) for run in runs for it in run.findings if it.check == "crash"
        ],
        audits=[it.summary(name) for run in runs for name, it in timings[run.run].audits.items()],
    )


def _matches(request: int, timings: Sequence[Timing], runs: Sequence[RunReport]) -> SlowGroup:
    found = [SlowRequest.of(timing.found) for timing in timings if timing.found]
    if not found:
        watched = any(run.header and run.header.mode == "watch" for run in runs)
        why = ". A watched program's calls have no ids" if watched else ""
        raise InvalidInput(f"no request with the id {request} ends in this log{why}")
    found.sort(key=lambda match: -(match.seconds or 0))
    it = found[0]
    blamed = it.cause, it.causes, it.undivided, it.summary, it.evidence, it.remedy
    return SlowGroup(*blamed, 1, 1, it.seconds, it, found)


def doubts(run: RunReport, timing: Timing) -> Iterator[str]:
    """What cannot be told about a run. Runs with the same limits give the same sentences."""
    header, name = run.header, clip(run.run) or "?"
    if header and header.mode == "watch":
        yield (
            "A watched program's log has only the length of each call to TensorRT, which is shown "
            "as undivided. It has no requests, and does not show when the GPU finished."
        )
    elif header and header.format == 1:
        yield f"The log is in format 1, {_UNSPLIT}"
        yield (
            "Format 1 has no rows, priorities, shapes or stalls, and no time for a dropped "
            "request. One that was cancelled while it ran reads as answered."
        )
    elif timing.unsplit:
        yield f"The log does not give the parts of every execution, {_UNSPLIT}"
    if timing.malformed:
        events = counted(timing.malformed, "execution")
        yield f"Run {name}: the times in {events} are left out, because lists differ in length."
    if run.earlier:
        yield f"Run {name}: the log is partial, so the requests before its start are not ranked."
