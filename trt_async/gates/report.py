"""What all the gates say together, of one run and of many."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self

from trt_async.events import Interface, Refusal, RunStarted
from trt_async.gates.requests import Requests, format_counts, format_refusals
from trt_async.gates.results import Finding, Record, Result, Verdict, overall


class Usage(Record, frozen=True):
    """What a run shows of one callback interface."""

    shown: Literal["unused", "dry-run", "proven"]
    callbacks: int
    blockers: tuple[str, ...]


class RunReport(Record, frozen=True):
    run: str
    verdict: Verdict
    runtime_proof: bool
    header: RunStarted | None
    events: int
    inferences: int  # The requests that were answered or failed.
    requests: Requests
    failed_loads: int
    ended: bool
    blockers: tuple[str, ...]
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    gates: dict[str, Result]
    interfaces: dict[Interface, Usage]
    refusals: dict[Refusal, int]  # The refused requests, by reason.
    #: If the log lacks the run's start, what its first checkpoint has instead: a ``summary`` of the
    #: counts and findings until then, or ``nothing``.
    earlier: Literal["summary", "nothing"] | None
    crashes: dict[str, int]  # Of instances, by Python model.
    models: tuple[str, ...] = ()  # The names of its first few engines.

    @property
    def peak_bytes(self) -> int:
        return sum(state.peak_bytes for state in self.gates["ledger"].states)

    @property
    def live_bytes(self) -> int:
        return sum(state.live_bytes for state in self.gates["ledger"].states)

    def __str__(self) -> str:
        return _summary(self, [*self.blockers, *self.findings])


class Report(Record, frozen=True):
    """``runtime_proof`` holds only if it holds for every run, and the counts are those of all the
    runs together. ``damage`` names damaged lines."""

    verdict: Verdict
    runtime_proof: bool
    requests: Requests
    failed_loads: int
    findings: tuple[Finding, ...]
    runs: tuple[RunReport, ...]
    damage: tuple[str, ...]
    refusals: dict[Refusal, int]

    @classmethod
    def of(cls, runs: Sequence[RunReport], damage: Sequence[str] = ()) -> Self:
        return cls(
            overall(run.verdict for run in runs),
            bool(runs) and all(run.runtime_proof for run in runs),
            sum((run.requests for run in runs), Requests()),
            sum(run.failed_loads for run in runs),
            tuple(finding for run in runs for finding in run.findings),
            tuple(runs),
            tuple(damage),
            dict(sum((Counter(run.refusals) for run in runs), Counter[Refusal]())),
        )

    def __str__(self) -> str:
        blockers = [blocker for run in self.runs for blocker in run.blockers]
        return _summary(self, [*blockers, *self.findings, *self.damage])


def _summary(report: Report | RunReport, reasons: Sequence[object]) -> str:
    head = f"{report.verdict} ({'with' if report.runtime_proof else 'no'} runtime proof)"
    counts = f"requests: {format_counts(report.requests, report.failed_loads)}"
    refused = [f"refused: {format_refusals(report.refusals)}"] if report.refusals else []
    return "\n  ".join([head, counts, *refused, *map(_line, reasons)])


def _line(reason: object) -> str:
    is_warning = isinstance(reason, Finding) and reason.verdict is Verdict.PASSED
    return f"warning: {reason}" if is_warning else str(reason)
