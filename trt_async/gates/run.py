"""What all the gates of one run share: how complete its record is, and what they have found."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from trt_async.events import EarlierFinding, Event, Line, RunStarted
from trt_async.gates.checks import REMEDIES, WARNINGS
from trt_async.gates.names import Names
from trt_async.gates.results import NOWHERE, Evidence, Finding, Place, Result, Verdict, worst

#: A fold says which events it wants, and what to call with each.
Handlers = dict[type[Event], Callable[[Any], None]]

MAX_FINDINGS = 20  # For each check. Further ones are only counted.


def conclude(
    gate: str,
    findings: Sequence[Finding] = (),
    *,
    used: bool = True,
    doubts: Sequence[str] = (),
    unseen: Iterable[str] = (),
    evidence: Evidence = "dry-run",
    called: bool = False,
    blockers: Sequence[str] = (),
    notes: Sequence[str] = (),
    states: Sequence[object] = (),
) -> Result:
    """Draw a verdict. A check with no finding passes, unless it is in doubt or ``unseen``."""
    clean = Verdict.INCONCLUSIVE if doubts else Verdict.PASSED
    names = [name for name in REMEDIES[gate] if name not in WARNINGS]
    checks = dict.fromkeys(names, clean if used else Verdict.NOT_APPLICABLE)
    checks |= dict.fromkeys(unseen, Verdict.NOT_APPLICABLE)
    reasons = [*blockers, *(doubts if used else ())]
    for finding in findings:
        if finding.check not in WARNINGS and finding.verdict is not Verdict.PASSED:
            checks[finding.check] = worst([checks[finding.check], finding.verdict])
            reasons.append(f"{finding.check}: {finding.message}")
    return Result(
        gate,
        worst(checks.values()),
        evidence,
        called and evidence == "runtime",
        checks,
        tuple(reasons),
        tuple(findings),
        tuple(notes),
        tuple(states),
    )


class Run:
    def __init__(self) -> None:
        self.id = ""
        self.header: RunStarted | None = None
        self.loss = ""  # The first sign that events are missing.
        self.ended = False
        self.open_ended = False  # Live, followed or rotated: more is to come, and that is fine.
        self.names = Names()
        self.findings: list[Finding] = []
        self._counts: Counter[tuple[str, str]] = Counter()

    @property
    def line(self) -> Line:
        return self.header.line if self.header else Line.UNKNOWN

    @property
    def evidence(self) -> Evidence:
        return "runtime" if self.header and self.header.backend == "tensorrt" else "dry-run"

    @property
    def watched(self) -> bool:
        return self.header is not None and self.header.mode == "watch"

    @property
    def doubts(self) -> list[str]:
        """Why nothing in this run can pass."""
        doubts = [self.loss] if self.loss else []
        if not self.ended and not self.open_ended:
            doubts.append("the run has not ended: it is still going, or it was killed")
        return doubts

    def finding(
        self,
        gate: str,
        check: str,
        message: str,
        *events: int,
        absence: bool = False,
        place: Place = NOWHERE,
    ) -> Finding:
        """``absence`` marks a finding that a lost event could explain away."""
        verdict = Verdict.INCONCLUSIVE if absence and self.loss else Verdict.FAILED
        return Finding(
            gate, check, verdict, message, REMEDIES[gate][check], events, self.id, *place
        )

    def find(
        self,
        gate: str,
        check: str,
        message: str,
        *events: int,
        absence: bool = False,
        place: Place = NOWHERE,
    ) -> None:
        self._keep(self.finding(gate, check, message, *events, absence=absence, place=place))

    def warn(self, gate: str, check: str, message: str, *events: int) -> None:
        self._keep(replace(self.finding(gate, check, message, *events), verdict=Verdict.PASSED))

    def recall(self, earlier: EarlierFinding) -> None:
        """Take on a finding from a checkpoint."""
        if earlier.check in REMEDIES.get(earlier.gate, ()):
            found = self.finding(earlier.gate, earlier.check, earlier.message, *earlier.events)
            place = {name: getattr(earlier, name) for name in Place._fields}
            self._keep(replace(found, verdict=Verdict(earlier.verdict), **place))
        elif earlier.verdict != "passed":
            self.loss = self.loss or "its checkpoint has a finding that this release does not know"

    def _keep(self, finding: Finding) -> None:
        """Doubtful findings never crowd out one that is certain, nor small leaks a large one."""
        key = (finding.gate, f"{finding.check} ({finding.verdict})")
        self._counts[key] += 1
        if self._counts[key] <= MAX_FINDINGS:
            self.findings.append(finding)
        elif finding.check == "leak":
            leaks = [
                it for it in self.findings if (it.check, it.verdict) == ("leak", finding.verdict)
            ]
            # By a wide margin, so that few are ever replaced, and so announced.
            if finding.size > 2 * (smallest := min(leaks, key=lambda it: it.size)).size:
                self.findings.remove(smallest)
                self.findings.append(finding)

    def forget_findings(self) -> None:
        self.findings.clear()
        self._counts.clear()

    def conclude(
        self, gate: str, more: Sequence[Finding] = (), notes: Sequence[str] = (), **facts: Any
    ) -> Result:
        kept = [finding for finding in self.findings if finding.gate == gate]
        findings = [*kept, *(finding for finding in more if finding not in kept)]
        unlisted = [
            f"{count - MAX_FINDINGS:,} more findings of {check} are not listed"
            for (owner, check), count in self._counts.items()
            if owner == gate and count > MAX_FINDINGS
        ]
        facts |= {"doubts": self.doubts, "evidence": self.evidence, "notes": [*notes, *unlisted]}
        return conclude(gate, findings, **facts)
