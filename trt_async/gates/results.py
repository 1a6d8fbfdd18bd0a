"""What a gate says. Everything here is frozen and pointer-free, and has a JSON form."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import msgspec

Evidence = Literal["dry-run", "runtime"]


class Verdict(StrEnum):
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    PASSED = "passed"
    NOT_APPLICABLE = "not-applicable"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Failed beats inconclusive, which beats passed, which beats not applicable."""
    seen = set(verdicts)
    return next((verdict for verdict in Verdict if verdict in seen), Verdict.NOT_APPLICABLE)


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """As ``worst``, but where nothing applies, nothing has been shown."""
    verdict = worst(verdicts)
    return Verdict.INCONCLUSIVE if verdict is Verdict.NOT_APPLICABLE else verdict


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


class Record(msgspec.Struct, frozen=True):
    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class Place(NamedTuple):
    """Where a finding is, as far as the log shows. The size is that of the memory concerned."""

    size: int = 0
    engine: str = ""
    phase: str = ""
    request: int = 0
    origin: str = ""

    def __str__(self) -> str:
        facts = [
            self.size and f"{self.size:,} bytes",
            self.engine,
            self.phase and f"phase {self.phase}",
            self.request and f"request {self.request}",
            self.origin,
        ]
        return ", ".join(str(fact) for fact in facts if fact)


NOWHERE = Place()


class Finding(Record, frozen=True):
    """What happened, the ``seq`` of the events that show it, and what to do.

    ``verdict`` is what it makes of its gate: inconclusive if it rests on the absence of an event
    that may have been lost, and passed if it is only a warning. The last five fields are its place.
    """

    gate: str
    check: str
    verdict: Verdict
    message: str
    remedy: str
    events: tuple[int, ...] = ()
    run: str = ""
    size: int = 0
    engine: str = ""
    phase: str = ""
    request: int = 0
    origin: str = ""

    @property
    def place(self) -> Place:
        return Place(self.size, self.engine, self.phase, self.request, self.origin)

    def __str__(self) -> str:
        cited = f" (events {', '.join(map(str, self.events))})" if self.events else ""
        return f"{self.gate}/{self.check}: {self.message}{cited}. {self.remedy}"


class Result(Record, frozen=True):
    """One gate's answer. ``states`` holds a snapshot of each owner that it judged."""

    gate: str
    verdict: Verdict
    evidence: Evidence
    runtime_proof: bool
    checks: dict[str, Verdict]
    blockers: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    states: tuple[Any, ...] = ()

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASSED

    def __str__(self) -> str:
        evidence = "runtime proof" if self.runtime_proof else f"{self.evidence}, no proof"
        return "; ".join([f"{self.gate}: {self.verdict} ({evidence})", *self.blockers])
