"""Feeds each run's events to its gates, and notices the ones that are missing."""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, get_args

from trt_async.events import (
    AnyEvent,
    CacheUsed,
    Checkpoint,
    Converted,
    Earlier,
    EarlierFinding,
    EngineClosed,
    EngineOpened,
    Event,
    Gap,
    Inferred,
    Interface,
    Line,
    Rotated,
    RunEnded,
    RunStarted,
    supports,
)
from trt_async.gates.algorithms import AlgorithmGate
from trt_async.gates.answers import AnswersGate
from trt_async.gates.debug import DebugGate
from trt_async.gates.growth import GrowthGate
from trt_async.gates.ledger import Ledger
from trt_async.gates.lifecycle import GATE_OF, Lifecycle
from trt_async.gates.output import OutputGate
from trt_async.gates.report import Report, RunReport, Usage
from trt_async.gates.requests import Outcomes
from trt_async.gates.results import Finding, Result, Verdict, overall
from trt_async.gates.run import Handlers, Run

_PARTIAL = "the log is partial: it lacks the first {:,} events, and has no summary of them"

_CACHE_TROUBLES = {
    "untrusted": "was loaded without the cache",
    "unwritable": "could not be kept in the cache",
    "stalled": "stopped waiting for another process to fill the cache",
}


class RunJudge:
    """Every gate, over one run. ``also`` adds a fold of the caller's own.

    Without ``gates``, it only feeds that fold and counts requests, and its verdict means nothing.
    """

    def __init__(self, also: Handlers | None = None, *, gates: bool = True) -> None:
        self.run = run = Run()
        self.seq = 0
        self._start = 1
        self._earlier: Literal["summary", "nothing"] | None = None
        self._rotated_at = -1
        self._lifecycle = lifecycle = Lifecycle(run)
        self.ledger = Ledger(run, lifecycle)
        self._outcomes = Outcomes(run)
        self._gates = (
            self.ledger,
            OutputGate(run, lifecycle, self.ledger.live),
            DebugGate(run, lifecycle),
            AlgorithmGate(run, lifecycle),
            lifecycle,
            GrowthGate(run, self.ledger),
            AnswersGate(run),
        )
        folds = [gate.handlers() for gate in self._gates] if gates else []
        folds += [self._outcomes.handlers(), also or {}, self._handlers()]
        self._dispatch: dict[type[Event], list[Callable[[Any], None]]] = {
            kind: [fold[kind] for fold in folds if kind in fold] for kind in get_args(AnyEvent)
        }

    def feed(self, events: Iterable[Event]) -> None:
        dispatch, seq = self._dispatch, self.seq
        for event in events:
            if event.seq != seq + 1 or not seq:
                if event.seq <= seq:  # A second copy of a line, or of a whole file.
                    if 0 < event.seq < self._start:  # Or an earlier file, too late to be judged.
                        self._lose("its files came out of order; check sorts them if named")
                    continue
                self._jump(seq, event)
            seq = event.seq
            for handle in dispatch[type(event)]:
                handle(event)
        self.seq = seq

    def report(self, *, live: bool = False) -> RunReport:
        """With ``live``, a run that has not ended is judged as far as it has got."""
        run = self.run
        run.open_ended = live or self._rotated_at == self.seq
        gates = {result.gate: result for result in (gate.result() for gate in self._gates)}
        requests = self._outcomes.tally.counts()
        blockers = [*run.doubts, *self._outcomes.blockers()]
        if self._earlier == "nothing":
            blockers.insert(0, _PARTIAL.format(self._start - 1))
        if all(result.verdict is Verdict.NOT_APPLICABLE for result in gates.values()):
            blockers = blockers or ["no gate applies: no callback was made"]
        notes = []
        if self._start > 1:
            summary = ", which has the earlier counts and findings" * (self._earlier == "summary")
            notes.append(f"judged from the checkpoint at event {self._start:,}{summary}")
        if run.open_ended and not run.ended:
            notes.append(f"judged up to event {self.seq:,}; the run goes on")
        doubt = [Verdict.INCONCLUSIVE] if blockers else []
        return RunReport(
            run.id,
            overall([*doubt, *(result.verdict for result in gates.values())]),
            any(result.runtime_proof for name, result in gates.items() if name != "lifecycle"),
            run.header,
            self.seq - self._start + 1,
            requests.answered + requests.failed,
            requests,
            self._outcomes.failed_loads,
            run.ended,
            tuple(blockers),
            tuple(notes),
            (
                *(finding for result in gates.values() for finding in result.findings),
                *(finding for finding in run.findings if finding.gate not in gates),
            ),
            gates,
            {kind: self._usage(kind, gates[GATE_OF[kind]]) for kind in Interface},
            dict(self._outcomes.tally.refusals),
            self._earlier,
            dict(self._outcomes.crashes),
            tuple(run.names.models),
        )

    def earlier(self) -> Earlier:
        """What a checkpoint must say of the run so far, if its file is to be judged alone."""
        report = self.report(live=True)
        ends = report.requests
        return Earlier(
            {
                "answered": ends.answered,
                "failed": ends.failed,
                "cancelled": ends.cancelled,
                "expired": ends.expired,
            },
            report.refusals,
            report.failed_loads,
            tuple(filter(None, map(_for_checkpoint, report.findings))),
            report.crashes,
        )

    def _usage(self, interface: Interface, gate: Result) -> Usage:
        callbacks, line = self._lifecycle.callbacks[interface], self.run.line
        if line is not Line.UNKNOWN and not supports(line, interface):
            return Usage("unused", callbacks, (f"line {line} lacks it",))
        blamed = interface in self._lifecycle.blamed
        if not callbacks:
            return Usage("unused", 0, gate.blockers if blamed else ())
        # Unrelated interfaces share the lifecycle gate, and one's fault does not block another.
        shared = gate.gate == "lifecycle" and not blamed
        blockers = tuple(self.run.doubts) if shared else gate.blockers
        if self.run.evidence == "runtime":
            return Usage("proven", callbacks, blockers)
        return Usage("dry-run", callbacks, (*blockers, "real TensorRT did not make the calls"))

    def _jump(self, previous: int, event: Event) -> None:
        """Deal with a run's first event, or the first after a hole."""
        self.run.id = event.run
        if not previous and isinstance(event, Checkpoint):
            self._start = event.seq
            for carried in event.carried:
                for handle in self._dispatch[type(carried)]:
                    handle(carried)
            # Those events were judged in their own file, where none was missing between them.
            self.run.forget_findings()
            self._lifecycle.forget_callbacks()
            self._outcomes.forget_loads()
            self._recall(event.earlier)
            self.ledger.after_checkpoint()
        elif event.seq > previous + 1:
            self._lose(f"events {previous + 1:,} to {event.seq - 1:,} are missing")
        if self.run.header is None and not isinstance(event, RunStarted):
            self._lose("the run's first line is missing")

    def _recall(self, earlier: Earlier | None) -> None:
        self._earlier = "summary" if earlier else "nothing"
        if earlier:
            self._outcomes.recall(earlier)
            for finding in earlier.findings:
                self.run.recall(finding)

    def _lose(self, sign: str) -> None:
        self.run.loss = self.run.loss or sign

    def _handlers(self) -> Handlers:
        return {
            RunStarted: lambda event: setattr(self.run, "header", event),
            RunEnded: lambda event: setattr(self.run, "ended", True),
            Rotated: lambda event: setattr(self, "_rotated_at", event.seq),
            Gap: lambda event: self._lose(f"events were lost: {event.reason}"),
            EngineOpened: self.run.names.opened,
            Inferred: self.run.names.inferred,
            EngineClosed: self.run.names.closed,
            Converted: self._converted,
            CacheUsed: self._cache_used,
        }

    def _cache_used(self, event: CacheUsed) -> None:
        """One warning of each kind is enough, since every entry of every model meets the same."""
        what = _CACHE_TROUBLES.get(event.outcome)
        if what and not any(finding.check == event.outcome for finding in self.run.findings):
            message = f"{self.run.names[event.engine]} {what}: {event.diagnostic}"
            self.run.warn("cache", event.outcome, message, event.seq)

    def _converted(self, event: Converted) -> None:
        if event.level == "warning":
            message = (
                f"in {event.precision}, output {event.output!r} of {self.run.names[event.engine]} "
                f"has a relative error of {event.relative_error:.2g}"
            )
            self.run.warn("precision", "conversion", message, event.seq)


def _for_checkpoint(found: Finding) -> EarlierFinding | None:
    """Growth may yet level off. So a warning of it is left out, and a failure is only a doubt."""
    verdict: Any = found.verdict.value
    if found.gate == "growth":
        if found.verdict is Verdict.PASSED:
            return None
        verdict = "inconclusive"
    return EarlierFinding(
        found.gate, found.check, verdict, found.message, found.events, *found.place
    )


class Judge:
    """Sorts the events of any number of runs, interleaved or not, to a judge for each."""

    def __init__(self, new_judge: Callable[[str], RunJudge] = lambda run: RunJudge()) -> None:
        self.runs: dict[str, RunJudge] = {}
        self._new_judge = new_judge

    def feed(self, events: Iterable[Event]) -> None:
        for run, stretch in groupby(events, attrgetter("run")):
            if run not in self.runs:
                self.runs[run] = self._new_judge(run)
            self.runs[run].feed(stretch)

    def report(self, *, live: bool = False) -> Report:
        return Report.of([judge.report(live=live) for judge in self.runs.values()])


def judge(events: Iterable[Event]) -> Report:
    """Every gate, over events that are already in memory."""
    all_runs = Judge()
    all_runs.feed(events)
    return all_runs.report()
