"""The fault sweep: fail each allocation of a function in turn, and see what it does about it."""

import contextlib
import gc
import itertools
import tempfile
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from trt_async.errors import DeviceFault, Error, InvalidInput
from trt_async.events import Declined, EngineLoaded, Refused
from trt_async.events.reader import read
from trt_async.gates import RunReport, Verdict
from trt_async.gates.results import Record, format_bytes
from trt_async.owners.journal import describe, scrub
from trt_async.runtime.harness import Harness, open_harness

Job = Callable[[Harness], Awaitable[object]]


class Outcome(StrEnum):
    RAISED = "raised"  # A trt_async.Error came out.
    ABSORBED = "absorbed"  # The harness did without a lane or a graph.
    RECOVERED = "recovered"  # It returned, and got as much done as with no fault.
    UNREACHED = "unreached"  # This time it made fewer allocations.
    HUNG = "hung"
    CRASHED = "crashed"
    LEAKED = "leaked"
    UNSAFE = "unsafe"  # A gate failed, for something other than a leak.
    SWALLOWED = "swallowed"  # It returned as if all were well, with work undone.


_SOUND = (Outcome.RAISED, Outcome.ABSORBED, Outcome.RECOVERED, Outcome.UNREACHED)


class Trial(Record, frozen=True):
    """The run in which the ``nth`` allocation was refused."""

    nth: int
    outcome: Outcome
    detail: str
    refused: Refused | None
    traceback: str  # Of what the function raised, if it did.
    report: RunReport

    @property
    def ok(self) -> bool:
        return self.outcome in _SOUND

    @property
    def balanced(self) -> bool:
        """Whether everything in the ledger had been released when the harness closed."""
        return self.report.live_bytes == 0

    def __str__(self) -> str:
        what = ""
        if refused := self.refused:
            facts = [format_bytes(refused.size), f"phase {refused.phase}", refused.origin]
            what = f" ({', '.join(filter(None, facts))})"
        return f"allocation {self.nth}{what}: {self.outcome}" + (self.detail and f": {self.detail}")


class Sweep(Record, frozen=True):
    backend: str
    trials: tuple[Trial, ...]

    @property
    def problems(self) -> tuple[Trial, ...]:
        return tuple(trial for trial in self.trials if not trial.ok)

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def balanced(self) -> bool:
        return all(trial.balanced for trial in self.trials)

    def __str__(self) -> str:
        head = (
            f"{'passed' if self.passed else 'failed'}: {len(self.problems)} problems "
            f"in {len(self.trials)} runs on the {self.backend} backend"
        )
        return "\n  ".join([head, *map(str, self.problems)])


async def fault_sweep(
    function: Job,
    *,
    backend: str = "dry-run",
    patience: float = 60,
    max_runs: int = 1000,
    **options: Any,
) -> Sweep:
    """Await ``function(harness)`` once as it is, then once for each allocation that it made.

    Each run has a new harness, opened with ``options``. One that takes more than ``patience``
    seconds is cancelled, and has hung. If the first run raises, so does this.
    """
    if not patience > 0:
        raise InvalidInput(f"patience is a positive number of seconds, got {patience}")
    if taken := sorted(options.keys() & {"log", "on_allocate"}):
        raise InvalidInput(f"the sweep sets {' and '.join(taken)} itself")
    options["backend"] = backend
    clean = await _run(function, 0, patience, options)
    if clean.hung:
        raise InvalidInput(f"with no fault, the function takes more than patience={patience}")
    if clean.report.verdict is Verdict.FAILED:
        raise InvalidInput(f"with no fault, the run has already {clean.report}")
    if not 0 < clean.allocations <= max_runs:
        raise InvalidInput(
            f"the function makes {clean.allocations:,} allocations, "
            f"and a sweep needs from 1 to max_runs={max_runs:,}"
        )
    trials = []
    for nth in range(1, clean.allocations + 1):
        run = await _run(function, nth, patience, options)
        trials.append(Trial(nth, *_outcome(run, clean), run.refused, run.traceback, run.report))
    return Sweep(backend, tuple(trials))


@dataclass(init=False)
class _Run:
    report: RunReport
    allocations: int
    engines_left: int
    hung: bool
    crashed: bool = False
    error: str = ""
    traceback: str = ""
    refused: Refused | None = None
    declined: str = ""
    loads: int = 0


async def _run(function: Job, nth: int, patience: float, options: dict[str, Any]) -> _Run:
    """Refuse the ``nth`` allocation, or with 0 none."""
    run, asked = _Run(), itertools.count(1)  # Its next() is atomic, and any thread may allocate.
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        # With a cache, the first run alone would make the allocations of the checks at load.
        options = {"cache": False} | options
        async with open_harness(
            log, on_allocate=lambda _: next(asked) != nth, **options
        ) as harness:
            with anyio.move_on_after(patience) as limit:
                try:
                    await function(harness)
                except Exception as error:
                    if not nth:
                        raise
                    # Only text is kept: the exception's frames would keep outputs alive.
                    run.error, run.crashed = describe(error), not _is_clean(error)
                    run.traceback = "".join(map(scrub, traceback.format_exception(error)))
            run.hung = anyio.current_time() >= limit.deadline  # Blocking the loop counts too.
            run.engines_left = await _let_go(harness)
        run.report, run.allocations = harness.report().runs[0], next(asked) - 1
        await anyio.to_thread.run_sync(_study, log, run)
    return run


async def _let_go(harness: Harness) -> int:
    """Close the engines that were left, and count them. What is live then is really held: until
    its lanes have stopped, an engine may still refer to the tensors of its last requests."""
    engines = harness._engines()
    left = sum(engine.ready for engine in engines)
    for engine in engines:
        with contextlib.suppress(Error):  # The log has it.
            await engine.aclose()
    if harness.statistics().live_bytes:
        gc.collect()
    return left


def _is_clean(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_clean, error.exceptions))
    return isinstance(error, Error) and not isinstance(error, DeviceFault)


def _study(log: Path, run: _Run) -> None:
    for event in read(log):
        match event:
            case Refused() if event.diagnostic.startswith("the handler refused"):
                run.refused = event
            case Declined() if run.refused and run.refused.diagnostic in event.reason:
                run.declined = event.what
            case EngineLoaded():
                run.loads += 1


def _outcome(run: _Run, clean: _Run) -> tuple[Outcome, str]:
    """The worst that can be said of a run, beside the one that had no fault."""
    faults = [finding for finding in run.report.findings if finding.verdict is Verdict.FAILED]
    if run.hung:
        return Outcome.HUNG, ""
    if run.crashed:
        return Outcome.CRASHED, run.error
    if faults:
        return Outcome.LEAKED if faults[0].check == "leak" else Outcome.UNSAFE, faults[0].message
    if (engines := run.engines_left - clean.engines_left) > 0:
        return Outcome.LEAKED, f"{engines} more engines were left open than with no fault"
    if (held := run.report.live_bytes - clean.report.live_bytes) > 0:
        return Outcome.LEAKED, f"{format_bytes(held)} more was still held than with no fault"
    if run.error:
        return Outcome.RAISED, run.error
    if run.refused is None:
        return Outcome.UNREACHED, ""
    if run.declined:
        return Outcome.ABSORBED, f"the engine did without a {run.declined}"
    answers, owed = run.report.requests.answered, clean.report.requests.answered
    if run.loads >= clean.loads and answers >= owed:
        return Outcome.RECOVERED, ""
    return Outcome.SWALLOWED, (
        f"it returned after {run.loads} of {clean.loads} loads and {answers} of {owed} requests"
    )
