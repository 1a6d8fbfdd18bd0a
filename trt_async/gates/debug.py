"""The debug listener lifecycle gate, and its eight prerequisites."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trt_async.errors import InvalidInput
from trt_async.events import (
    CallbackFailed,
    Collected,
    Expecting,
    Interface,
    Line,
    OwnerCreated,
    OwnerStepped,
    TensorSeen,
    supports,
)
from trt_async.gates.checks import REMEDIES, WARNINGS
from trt_async.gates.lifecycle import Lifecycle
from trt_async.gates.listener import Cited, DebugSnapshot, advance
from trt_async.gates.results import Finding, Record, Result, Verdict, worst
from trt_async.gates.run import MAX_FINDINGS, Handlers, Run, conclude

PREREQUISITES = tuple(name for name in REMEDIES["debug"] if name not in WARNINGS)
CALLBACK_TABLE = ("process_debug_tensor",)


class Prerequisite(Record, frozen=True):
    name: str
    owner: int
    line: Line
    verdict: Verdict
    blocker: str = ""
    events: Cited = ()

    def __str__(self) -> str:
        return f"{self.name}: {self.verdict}" + (f" ({self.blocker})" if self.blocker else "")


def _faults(s: DebugSnapshot, live: bool) -> Iterator[tuple[str, Verdict, str, Cited]]:
    """Everything that stands against a prerequisite, causes before their effects."""
    failed, unknown = Verdict.FAILED, Verdict.INCONCLUSIVE
    absent = unknown if s.lossy else failed  # For a fault that a lost event could explain away.

    for name, cited, verdict, what in [
        ("borrowed-tensor", s.escaped_views, failed, "a view of a tensor outlived its callback"),
        ("borrowed-tensor", s.unread_tensors, failed, "a tensor was not read in its callback"),
        ("no-throw-attach", s.stuck_attaches, failed, "a failed attach left it in place"),
        ("stable-owner", s.displacements, failed, "it was no longer in place at its detach"),
        ("no-throw-callbacks", s.escaped_exceptions, failed, "an exception reached TensorRT"),
        ("attach-entry", s.second_attaches, absent, "it was offered to a second context"),
        ("detach-before-release", s.wrong_steps, failed, "it took a step out of turn"),
        ("detach-before-release", s.stray_callbacks, absent, "it was called while not attached"),
    ]:
        if cited:
            yield name, verdict, what, cited

    if not supports(s.line, Interface.DEBUG_LISTENER):
        verdict = unknown if s.line is Line.UNKNOWN else failed
        yield "attach-and-detach", verdict, f"line {s.line} has no known debug listener", ()
    if s.last_attach:
        if s.confirmed is False:
            yield "attach-entry", failed, "TensorRT did not confirm the attach", s.last_attach
        if s.confirmed is None:
            for name in ("attach-entry", "stable-owner"):
                yield name, unknown, "it was not attached through TensorRT", s.last_attach
        if s.methods is None:
            yield "callback-table", unknown, "it was not attached through TensorRT", s.last_attach
        elif lacking := [method for method in CALLBACK_TABLE if method not in s.methods]:
            bare = f"no object in place overrides {', '.join(lacking)}"
            yield "callback-table", failed, bare, s.last_attach
    if s.run_ended or not live:
        verdict, was = (absent, "was never") if s.run_ended else (unknown, "is not yet")
        if s.attached:
            yield "attach-and-detach", verdict, f"it {was} detached", s.last_attach
        if not s.released:
            yield "detach-before-release", verdict, f"it {was} released", s.last_attach


def prerequisites(snapshot: DebugSnapshot, *, live: bool = False) -> tuple[Prerequisite, ...]:
    """The eight. With ``live``, a listener that is still in use is judged as far as it has got."""
    found = {
        name: Prerequisite(name, snapshot.owner, snapshot.line, Verdict.PASSED)
        for name in PREREQUISITES
    }
    for name, verdict, blocker, cited in _faults(snapshot, live):
        if worst([verdict, found[name].verdict]) is not found[name].verdict:
            found[name] = replace(found[name], verdict=verdict, blocker=blocker, events=cited)
    return tuple(found.values())


def debug_gate(snapshot: DebugSnapshot, results: Sequence[Prerequisite] | None = None) -> Result:
    """Judge one listener from its snapshot alone, or from that and eight supplied results."""
    if results is None:
        results = prerequisites(snapshot)
    if sorted(result.name for result in results) != sorted(PREREQUISITES):
        raise InvalidInput(f"give one result for each of: {', '.join(PREREQUISITES)}")
    for result in results:
        if (result.owner, result.line) != (snapshot.owner, snapshot.line):
            raise InvalidInput(
                f"{result.name} is of owner {result.owner} on line {result.line}, but the "
                f"snapshot is of owner {snapshot.owner} on line {snapshot.line}"
            )
    if snapshot.line is Line.V8:
        return conclude("debug", used=False, blockers=[_LINE_8], states=[snapshot])
    return conclude(
        "debug",
        _findings(snapshot, results),
        used=_used(snapshot),
        doubts=["events are missing"] if snapshot.lossy else [],
        evidence=snapshot.evidence,
        called=snapshot.invocations > 0,
        states=[snapshot],
    )


_LINE_8 = "line 8 has no IDebugListener"


def _used(snapshot: DebugSnapshot) -> bool:
    return bool(snapshot.last_attach or snapshot.invocations or snapshot.escaped_exceptions)


def _findings(s: DebugSnapshot, results: Sequence[Prerequisite], run: str = "") -> list[Finding]:
    said = [  # A prerequisite that is said not to apply has not been shown to hold.
        (r.name, worst([r.verdict, Verdict.INCONCLUSIVE]), r.blocker or "not shown", r.events)
        for r in results
        if r.verdict != Verdict.PASSED
    ] + [
        ("arrival", Verdict.PASSED, f"tensor {tensor!r} was asked for and never arrived", (seq,))
        for tensor, seq in s.missing.items()
    ]
    return [
        Finding(
            "debug", check, verdict, f"owner {s.owner}: {what}", REMEDIES["debug"][check], seqs, run
        )
        for check, verdict, what, seqs in said
    ]


class DebugGate:
    """The same, for every listener in a run."""

    def __init__(self, run: Run, lifecycle: Lifecycle) -> None:
        self._run = run
        self._lifecycle = lifecycle
        self._snapshots: dict[int, DebugSnapshot] = {}

    def handlers(self) -> Handlers:
        return {
            OwnerCreated: self._created,
            TensorSeen: self._seen,
            **dict.fromkeys([OwnerStepped, CallbackFailed, Expecting, Collected], self._advance),
        }

    def result(self) -> Result:
        run = self._run
        snapshots = [
            replace(snapshot, evidence=run.evidence, run_ended=run.ended, lossy=bool(run.loss))
            for snapshot in self._snapshots.values()
        ]
        if run.line is Line.V8:
            return run.conclude("debug", used=False, blockers=[_LINE_8], states=snapshots)
        findings = [
            finding
            for s in snapshots
            for finding in _findings(s, prerequisites(s, live=True), run.id)
        ]
        findings.sort(key=lambda finding: list(Verdict).index(finding.verdict))
        return run.conclude(
            "debug",
            findings[: MAX_FINDINGS * len(PREREQUISITES)],
            used=any(map(_used, snapshots)),
            called=any(snapshot.invocations for snapshot in snapshots),
            states=snapshots,
        )

    def _created(self, event: OwnerCreated) -> None:
        if event.interface is Interface.DEBUG_LISTENER:
            self._snapshots[event.owner] = DebugSnapshot(event.owner, event.line)

    def _seen(self, event: TensorSeen) -> None:
        self._lifecycle.called(event)
        self._advance(event)

    def _advance(
        self, event: OwnerStepped | TensorSeen | CallbackFailed | Expecting | Collected
    ) -> None:
        if snapshot := self._snapshots.get(event.owner):
            self._snapshots[event.owner] = advance(snapshot, event)
