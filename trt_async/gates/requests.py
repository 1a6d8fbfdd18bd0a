"""Counts how requests ended and how many loads failed.

Every request ends in exactly one event, although those that the server refuses share theirs. Log
format 1 broke that rule, and had no event for a failed load. Both are made up for here.

A pipeline is one request. What an engine runs for another model is a stage, and is not counted.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from operator import add
from typing import Self

from msgspec.structs import asdict, astuple

from trt_async.events import (
    STAGE_KEY,
    Dropped,
    Earlier,
    Ending,
    EngineClosed,
    EngineLoaded,
    EngineOpened,
    Inferred,
    InstanceChanged,
    LoadFailed,
    PipelineEnded,
    Refusal,
    RunStarted,
    ServerRefused,
    Status,
)
from trt_async.gates.results import Record
from trt_async.gates.run import Handlers, Run

# A request that runs again goes to the front of its queue, so only recent failures come back.
_REMEMBERED = 4096


class Requests(Record, frozen=True):
    """How many requests ended in each way. Under ``watch``, each execution is one request."""

    answered: int = 0
    failed: int = 0
    cancelled: int = 0
    expired: int = 0
    refused: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {end}" for end, count in asdict(self).items())


def format_counts(requests: Requests, failed_loads: int) -> str:
    """What goes beside a verdict."""
    if not failed_loads:
        return str(requests)
    return f"{requests}; {failed_loads:,} {'load' if failed_loads == 1 else 'loads'} failed"


def format_refusals(refusals: Mapping[Refusal, int]) -> str:
    commonest_first = Counter(refusals).most_common()
    return ", ".join(f"{count:,} {reason}" for reason, count in commonest_first)


def describe_crash(event: InstanceChanged) -> str:
    cause = f": {event.diagnostic.rstrip().removesuffix('.')}" if event.diagnostic else ""
    return f"instance {event.instance} of {event.name}, version {event.version}, crashed{cause}"


class Tally:
    """Counts requests as they end. With ``stages``, what an engine runs for other models counts.

    With ``relists``, a failed execution may list requests that went on to run again, as in format
    1, and each counts by its last listing.
    """

    def __init__(self, relists: bool = False, *, stages: bool = False) -> None:
        self.relists = relists
        self._stages = stages
        self.refusals: Counter[Refusal] = Counter()
        self._ends: Counter[str] = Counter()  # All but the refusals.
        self._recent_failures: OrderedDict[int, None] = OrderedDict()

    def counts(self) -> Requests:
        return Requests(**self._ends, refused=self.refusals.total())

    def recall(self, earlier: Earlier) -> None:
        self._ends.update({str(end): count for end, count in earlier.requests.items()})
        self.refusals.update(earlier.refusals)

    def inferred(self, event: Inferred) -> None:
        if self._recent_failures:
            self._retract(event.requests)
        ended = len(event.requests) or (0 if event.others else 1)
        if event.context and not self._stages:
            ended -= sum([STAGE_KEY in context for context in event.context[:ended]])
        if event.status is Status.OK:
            self._ends["answered"] += ended
        else:
            self._ends["failed"] += ended
            if self.relists:
                self._remember(event.requests)

    def dropped(self, event: Dropped) -> None:
        self._retract([event.request])
        if self._stages or STAGE_KEY not in event.context:
            self._count(event.reason)

    def pipeline_ended(self, event: PipelineEnded) -> None:
        self._count(event.stages[0].outcome or "failed")

    def server_refused(self, event: ServerRefused) -> None:
        self.refusals.update(event.counts)

    def _count(self, end: Ending | Refusal) -> None:
        match end:
            case "answered" | "failed" | "cancelled" | "expired":
                self._ends[end] += 1
            case _:
                self.refusals[end] += 1

    def _remember(self, requests: Iterable[int]) -> None:
        self._recent_failures.update(dict.fromkeys(requests))
        while len(self._recent_failures) > _REMEMBERED:
            self._recent_failures.popitem(last=False)

    def _retract(self, requests: Iterable[int]) -> None:
        for request in requests:
            if request in self._recent_failures:
                del self._recent_failures[request]
                self._ends["failed"] -= 1


class Outcomes:
    """The requests, loads and crashes of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.tally = Tally()
        self.failed_loads = 0
        self.crashes: Counter[str] = Counter()  # Of instances, by Python model.
        self._infers_failed_loads = False
        self._loading: set[int] = set()

    def handlers(self) -> Handlers:
        return {
            RunStarted: self._started,
            Inferred: self.tally.inferred,
            Dropped: self.tally.dropped,
            ServerRefused: self.tally.server_refused,
            PipelineEnded: self.tally.pipeline_ended,
            InstanceChanged: self._instance_changed,
            LoadFailed: self._load_failed,
            EngineOpened: self._opened,
            EngineLoaded: lambda event: self._loading.discard(event.engine),
            EngineClosed: self._closed,
        }

    def blockers(self) -> list[str]:
        """A run in which things only went wrong has not shown that they are safe when they work."""
        requests = self.tally.counts()
        counts = {"load": self.failed_loads, "inference": requests.failed}
        failures = [f"{n:,} {what}{'s' * (n > 1)}" for what, n in counts.items() if n]
        wrong = [f"{' and '.join(failures)} failed"] if failures else []
        if refused := requests.refused:
            wrong.append(
                f"{refused:,} {'request was' if refused == 1 else 'requests were'} refused"
            )
        if requests.answered or not wrong:
            return []
        return [f"{', '.join(wrong)}, and no inference was answered"]

    def recall(self, earlier: Earlier) -> None:
        self.tally.recall(earlier)
        self.failed_loads += earlier.failed_loads
        self.crashes.update(earlier.crashes)

    def forget_loads(self) -> None:
        """A checkpoint carries an engine's opening, and does not say whether it has loaded."""
        self._loading.clear()

    def _started(self, event: RunStarted) -> None:
        self.tally.relists = event.format == 1
        # Only a harness promises to say that an engine has loaded.
        self._infers_failed_loads = event.format == 1 and event.mode == "harness"

    def _load_failed(self, event: LoadFailed) -> None:
        self.failed_loads += 1

    def _instance_changed(self, event: InstanceChanged) -> None:
        if event.outcome == "crashed":
            self.crashes[event.name] += 1
            self._run.warn("python", "crash", describe_crash(event), event.seq)

    def _opened(self, event: EngineOpened) -> None:
        if self._infers_failed_loads:
            self._loading.add(event.engine)

    def _closed(self, event: EngineClosed) -> None:
        if event.engine in self._loading:
            self._loading.remove(event.engine)
            if not self._run.loss:  # Or the news that it had loaded may be what was lost.
                self.failed_loads += 1
