"""Two runs side by side, and whether the second is worse than it is allowed to be."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from trt_async.analysis.measures import Histogram
from trt_async.analysis.profile import Activity, profile_logs
from trt_async.errors import InvalidInput
from trt_async.events import Refusal
from trt_async.events.reader import LogPath
from trt_async.gates import Requests, RunReport, Verdict
from trt_async.gates.results import Record

Measure = Literal["peak_bytes", "median_us", "p99_us"]

_PERCENTILES: dict[Measure, int] = {"median_us": 50, "p99_us": 99}
_LIKE_WITH_LIKE = "both latencies are only the time in the queue and on a lane"
_FEW_CANCELLED = 1  # In percentage points. Fewer could not hide the 99th percentile.


@dataclass(frozen=True)
class Limits:
    """The most that each may rise, in percent, and how many tactics may change. None is any.

    ``failures`` is in percentage points, of all the requests.
    """

    peak_bytes: float | None = None
    median_us: float | None = None
    p99_us: float | None = None
    tactics: int | None = None
    failures: float = 0

    def __post_init__(self) -> None:
        for limit in vars(self).values():
            if limit is not None and not limit >= 0:  # NaN would let everything through.
                raise InvalidInput(f"a limit is a number from 0 up, got {limit}")


class Figure(Record, frozen=True):
    """``change`` is in percent: None if a side is missing, or if it rose from nothing."""

    measure: Measure
    engine: str | None
    a: int | None
    b: int | None
    change: float | None
    exceeded: bool


class Tactic(Record, frozen=True):
    """A layer whose tactic differs. None means that the engine has no such layer."""

    engine: str
    layer: str
    a: str | None
    b: str | None


class Comparison(Record, frozen=True):
    """``verdict`` is failed if there are regressions, and else inconclusive if there are doubts."""

    verdict: Verdict
    regressions: list[str]
    doubts: list[str]
    notes: list[str]
    runs: tuple[str, str]
    verdicts: dict[str, tuple[Verdict, Verdict]]
    requests: tuple[Requests, Requests]
    refusals: tuple[dict[Refusal, int], dict[Refusal, int]]
    failed_loads: tuple[int, int]
    figures: list[Figure]
    layers_compared: int
    tactics: list[Tactic]


def compare(first: LogPath, second: LogPath, limits: Limits) -> Comparison:
    """Compare the latest run of each log."""
    (a, engines_a, pipelines_a), (b, engines_b, pipelines_b) = _latest(first), _latest(second)
    verdicts = {"overall": (a.verdict, b.verdict)}
    verdicts |= {gate: (a.gates[gate].verdict, b.gates[gate].verdict) for gate in a.gates}
    figures = [_figure("peak_bytes", None, a.peak_bytes, b.peak_bytes, limits)]
    tactics: list[Tactic] = []
    notes = [f"B has a warning: {it}" for it in b.findings if it.verdict is Verdict.PASSED]
    layers = 0
    for name in pipelines_a | pipelines_b:
        times = [side.get(name, Histogram()) for side in (pipelines_a, pipelines_b)]
        figures += _latencies(name, times, limits)
    for name, old, new in _pairs(engines_a, engines_b):
        sides = old.latencies, new.latencies
        alike = old.latencies.split == new.latencies.split or not all(sides)
        times = [side.total if alike else side.queued_and_running for side in sides]
        if not alike:
            notes.append(f"one log does not split the time of {name}, so {_LIKE_WITH_LIKE}")
        figures += _latencies(name, times, limits)
        for layer in old.tactics | new.tactics if old.tactics and new.tactics else ():
            layers += 1
            if old.tactics.get(layer) != new.tactics.get(layer):
                tactics.append(Tactic(name, layer, old.tactics.get(layer), new.tactics.get(layer)))

    regressions = [
        f"the {gate} gate fails in B, and did not in A"
        for gate in a.gates
        if b.gates[gate].verdict is Verdict.FAILED and a.gates[gate].verdict is not Verdict.FAILED
    ]
    # One part of a run may well be worse than another run's whole, or better.
    if a.earlier != "nothing" and b.earlier != "nothing":
        regressions += _failures(a, b, limits)
    if not (a.earlier or b.earlier):
        regressions += [_excess(figure, limits) for figure in figures if figure.exceeded]
    if limits.tactics is not None and len(tactics) > limits.tactics:
        regressions.append(f"tactics changed in {len(tactics):,} layers, past {limits.tactics:,}")
    doubts = [*_partial("A", a), *_partial("B", b), *_doubts(a, b, figures, layers, limits)]
    if limits.median_us is not None or limits.p99_us is not None:
        doubts += _unpaired(engines_a, engines_b)
    verdict = Verdict.FAILED if regressions else Verdict.INCONCLUSIVE if doubts else Verdict.PASSED
    return Comparison(
        verdict,
        regressions,
        doubts,
        notes,
        (a.run, b.run),
        verdicts,
        (a.requests, b.requests),
        (a.refusals, b.refusals),
        (a.failed_loads, b.failed_loads),
        figures,
        layers,
        tactics,
    )


def describe(figure: Figure) -> str:
    latency = f"{figure.measure.removesuffix('_us')} latency of {figure.engine}"
    return "peak memory" if figure.engine is None else latency


def _latest(path: LogPath) -> tuple[RunReport, dict[str, Activity], dict[str, Histogram]]:
    """The run, its engines, and the latency of its pipelines."""
    report, profiles = profile_logs([path], last=True)
    [run] = report.runs
    if not profiles:
        return run, {}, {}
    profile = profiles[run.run]
    return run, profile.engines, {name: it.latency for name, it in profile.pipelines.items()}


def _latencies(name: str, times: list[Histogram], limits: Limits) -> Iterator[Figure]:
    for measure, percent in _PERCENTILES.items() if any(times) else ():
        before, after = (side.percentile(percent) if side else None for side in times)
        yield _figure(measure, name, before, after, limits)


def _pairs(
    a: dict[str, Activity], b: dict[str, Activity]
) -> Iterator[tuple[str, Activity, Activity]]:
    """By name, and those of one name in the order of their loads. A lone engine is paired with a
    lone engine, since a new build has a new name."""
    old, new = _by_name(a), _by_name(b)
    if len(old) == len(new) == 1:
        old = dict(zip(new, old.values(), strict=True))
    for key in old | new:
        before, after = (a[old[key]] if key in old else None), (b[new[key]] if key in new else None)
        yield new.get(key) or old[key], before or Activity(), after or Activity()


def _by_name(engines: dict[str, Activity]) -> dict[tuple[str, int], str]:
    """Each engine's name as it is shown, by its given name and its place among those that share it.

    An id will not do for the place, because any other load, even one that fails, changes the ids.
    """
    places: Counter[str] = Counter()
    shown = {}
    for name, activity in sorted(engines.items(), key=lambda it: it[1].engine):
        places[activity.name] += 1
        shown[activity.name, places[activity.name]] = name
    return shown


def _unpaired(a: dict[str, Activity], b: dict[str, Activity]) -> Iterator[str]:
    old = _by_name(a)
    for (given, place), name in _by_name(b).items():
        if place > 1 and (given, place) not in old and b[name].latencies:
            yield f"A has fewer engines called {given}, and so none to compare {name} with"


def _partial(side: str, run: RunReport) -> Iterator[str]:
    if run.earlier:
        yield f"{side} is partial: the files with the start of its run are missing"
    if not run.ended and not run.blockers:
        yield f"{side} is partial: its run goes on in a later file"


def _figure(
    measure: Measure, engine: str | None, a: int | None, b: int | None, limits: Limits
) -> Figure:
    if a is None or b is None:
        return Figure(measure, engine, a, b, None, False)
    change = 100 * (b - a) / a if a else None if b else 0.0
    limit = getattr(limits, measure)
    return Figure(measure, engine, a, b, change, limit is not None and 100 * (b - a) > limit * a)


def _excess(figure: Figure, limits: Limits) -> str:
    rise = "from nothing" if figure.change is None else f"by {figure.change:.1f}%"
    return f"{describe(figure)} rose {rise}, past {getattr(limits, figure.measure):g}%"


def _share(requests: Requests, *ends: str) -> Fraction:
    """In percent, and exact, so that rounding cannot pass a limit."""
    return Fraction(100 * sum(getattr(requests, end) for end in ends), requests.total or 1)


def _failures(a: RunReport, b: RunReport, limits: Limits) -> Iterator[str]:
    """Turning requests away is no better than failing them, and makes the rest look fast. The
    second share includes the first, so that refusing what used to fail is no regression."""
    shares = {
        "failed": ["failed"],
        "failed, expired or were refused": ["failed", "expired", "refused"],
    }
    for what, ends in shares.items():
        before, after = _share(a.requests, *ends), _share(b.requests, *ends)
        if float(after - before) > limits.failures:
            yield f"the share of requests that {what} rose from {_rise(before, after)}"
            break
    if b.failed_loads > a.failed_loads:
        yield f"failed loads rose from {a.failed_loads:,} to {b.failed_loads:,}"


def _rise(before: Fraction, after: Fraction) -> str:
    return f"{float(before):.4g}% to {float(after):.4g}%"


def _doubts(
    a: RunReport, b: RunReport, figures: list[Figure], layers: int, limits: Limits
) -> Iterator[str]:
    """A limit that could not be applied has not been kept."""
    if b.verdict is Verdict.INCONCLUSIVE:
        yield f"B is inconclusive: {'; '.join(b.blockers) or 'see trt-async check'}"
    elif a.requests.answered and not b.requests.answered:
        yield "B answered no request"
    if limits == Limits():
        return
    if a.blockers:
        yield f"A is incomplete: {'; '.join(a.blockers)}"
    if a.header and b.header and a.header.backend != b.header.backend:
        yield f"A ran on {a.header.backend}, and B on {b.header.backend}"
    for measure in _PERCENTILES:
        if getattr(limits, measure) is not None:
            baseline = [f for f in figures if f.measure == measure and f.a is not None]
            if not baseline:
                yield f"A has no {measure.removesuffix('_us')} latency to compare with"
            yield from (f"B has no {describe(f)}" for f in baseline if f.b is None)
    if limits.median_us is not None or limits.p99_us is not None:
        # Callers give up on the slowest requests, which are then not timed.
        before, after = _share(a.requests, "cancelled"), _share(b.requests, "cancelled")
        if float(after - before) > max(limits.failures, _FEW_CANCELLED):
            yield f"B's latency leaves out cancelled requests, up from {_rise(before, after)}"
    if limits.tactics is not None and not layers:
        yield "no engine has tactics in both logs: load it with algorithms=True"
