"""The algorithm snapshot gate."""

from collections.abc import Callable

from trt_async.events import AlgorithmSeen, AlgorithmsOffered, Interface, Line, supports
from trt_async.gates.checks import REMEDIES
from trt_async.gates.excerpt import as_line
from trt_async.gates.lifecycle import Lifecycle
from trt_async.gates.results import Finding, Result, Verdict
from trt_async.gates.run import Handlers, Run, conclude

#: The four parts of a snapshot, and how to tell that each was copied.
_PARTS: dict[str, Callable[[AlgorithmSeen], bool]] = {
    "timing": lambda seen: None not in (seen.timing_ms, seen.workspace),
    "context": lambda seen: None not in (seen.inputs, seen.outputs, seen.shapes),
    "io": lambda seen: (
        seen.layouts is not None and all(layout.strides is not None for layout in seen.layouts)
    ),
    "variant": lambda seen: None not in (seen.implementation, seen.tactic),
}


def missing_parts(snapshot: AlgorithmSeen) -> tuple[str, ...]:
    return tuple(part for part, copied in _PARTS.items() if not copied(snapshot))


def _lacking(line: Line) -> list[str]:
    has_it = supports(line, Interface.ALGORITHM_SELECTOR)
    lacks = "is not known to have an" if line is Line.UNKNOWN else "has no"
    return [] if has_it else [f"line {line} {lacks} IAlgorithmSelector"]


def algorithm_gate(
    line: Line | str,
    *,
    selector_owner: bool,
    result_lifetime: bool,
    timing: bool,
    context: bool,
    io: bool,
    variant: bool,
) -> Result:
    """Judge from six flags. Each false one is a named blocker, and so is the wrong line."""
    flags = [selector_owner, result_lifetime, timing, context, io, variant]
    remedies = REMEDIES["algorithms"]
    unready = [check for check, ready in zip(remedies, flags, strict=True) if not ready]
    if lacking := _lacking(as_line(line)):
        blockers = [*lacking, *(f"{check}: not ready" for check in unready)]
        return conclude("algorithms", used=False, blockers=blockers)
    return conclude(
        "algorithms",
        [Finding("algorithms", c, Verdict.FAILED, "not ready", remedies[c]) for c in unready],
    )


def algorithm_surface(line: Line | str) -> Result:
    """What this package supports on a line. With no selector, the inspector gives two parts."""
    selector = supports(as_line(line), Interface.ALGORITHM_SELECTOR)
    inspector = as_line(line) is not Line.UNKNOWN
    return algorithm_gate(
        line,
        selector_owner=selector,
        result_lifetime=selector,
        timing=selector,
        context=inspector,
        io=selector,
        variant=inspector,
    )


class AlgorithmGate:
    """The same flags, derived from a build's events."""

    def __init__(self, run: Run, lifecycle: Lifecycle) -> None:
        self._run = run
        self._lifecycle = lifecycle
        self._selected = 0
        self._inspected = 0
        self._uninspectable: set[str] = set()

    def handlers(self) -> Handlers:
        return {AlgorithmSeen: self._seen, AlgorithmsOffered: self._lifecycle.called}

    def result(self) -> Result:
        notes = []
        if self._inspected:
            parts = ", ".join(part for part in _PARTS if part in self._uninspectable)
            notes.append(f"{self._inspected:,} snapshots from the inspector, lacking: {parts}")
        lacking = _lacking(self._run.line)
        return self._run.conclude(
            "algorithms",
            used=self._selected > 0 and not lacking,
            called=self._selected > 0,
            blockers=lacking,
            notes=notes,
        )

    def _seen(self, event: AlgorithmSeen) -> None:
        if not event.owner:
            self._inspected += 1
            self._uninspectable.update(missing_parts(event))
            return
        self._selected += 1
        about = f"the snapshot of layer {event.layer!r}"
        life = self._lifecycle.owners.get(event.owner)
        if life and life.interface is Interface.ALGORITHM_SELECTOR:
            self._lifecycle.called(event)
        else:
            stray = f"{about} is from owner {event.owner}, which is no selector"
            self._run.find("algorithms", "selector-owner", stray, event.seq, absence=True)
        for part in missing_parts(event):
            self._run.find("algorithms", part, f"{about} lacks this part", event.seq)
