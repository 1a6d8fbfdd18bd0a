"""Follows one run's requests until their callers resume, and keeps the slowest with their evidence.

An execution is *settled* once its ``Resumed`` has come, or once so many others have followed it
that none is expected. Settled executions are added up a table at a time. The search for evidence
is the only step whose cost depends on the depth of the queue, so it is made only for a request that
is still among the slowest one table later. By then the log also has the stall that delayed it.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import takewhile

from msgspec.structs import replace

from trt_async.analysis.evidence import evidence_for
from trt_async.analysis.history import History
from trt_async.analysis.measures import entry
from trt_async.analysis.naming import MAX_ENGINES, Names
from trt_async.analysis.tail import Tail
from trt_async.analysis.times import Request, Settled, Table, dropped
from trt_async.events import (
    Delayed,
    Dropped,
    EngineClosed,
    EngineOpened,
    Inferred,
    LoopStalled,
    Refused,
    Resumed,
    Status,
)
from trt_async.gates.run import Handlers

# All of these count executions.
TABLE = 1024
_PATIENCE = 8192  # Workers can empty a full queue before a stalled loop resumes any caller.
_QUEUE_DEPTH = 8192


class Timing:
    """With ``wanted``, it follows only the request of that id. ``also`` sees every table."""

    def __init__(
        self, wanted: int | None = None, also: Callable[[Table], None] | None = None
    ) -> None:
        self.names = Names()
        self.tails: dict[str, Tail] = {}  # Of answered requests, by engine.
        self.found: Request | None = None
        self.examples: dict[str, int] = {}  # The first request that got no answer, by the reason.
        self.unsplit = False  # The log does not split some execution's time.
        self.malformed = 0  # Events whose lists differ in length.
        self._wanted = wanted
        self._also = also
        self._history = History(_PATIENCE + 2 * TABLE + _QUEUE_DEPTH)
        self._unsettled: dict[tuple[int, ...], tuple[str, Inferred]] = {}
        self._settled: defaultdict[str, list[Settled]] = defaultdict(list)
        self._due = TABLE
        self._marks = deque([0], maxlen=_PATIENCE // TABLE + 1)  # The seq at each recent table.
        self._seen: set[Request] = set()  # Those that were kept as of the last table.

    def handlers(self) -> Handlers:
        return {
            EngineOpened: self.names.opened,
            EngineClosed: self.names.closed,
            Inferred: self.inferred,
            Resumed: self._resumed,
            Dropped: self._dropped,
            LoopStalled: lambda event: self._history.happened("", event),
            Delayed: self._hindered,
            Refused: self._hindered,
        }

    def inferred(self, event: Inferred) -> None:
        engine, requests = self.names[event.engine], event.requests
        self._history.executed(engine, event)
        self._due -= 1
        if not self._due:
            self._marks.append(event.seq)
            self._add_up(self._marks[0])
        if event.parts_us is None:
            self.unsplit = True
        if self._wanted is not None:
            if self._wanted in requests:
                self._await_callers(engine, event)
        elif event.status is not Status.OK:
            if requests and event.parts_us:  # In format 1 they may yet be answered.
                self.examples.setdefault("failed", requests[0])
        elif requests:
            self._await_callers(engine, event)
        elif not event.others:  # A watched call counts as one request that has no id.
            self._settle(engine, replace(event, requests=(0,), queued_us=(0,), before_us=()))

    def finish(self) -> None:
        """Settle what is left, and let go of the history."""
        self._add_up(math.inf)
        self._investigate()
        self._history = History(TABLE)

    def _await_callers(self, engine: str, event: Inferred) -> None:
        size = len(event.requests)
        if len(event.queued_us) != size or len(event.before_us) not in (0, size):
            self.malformed += 1
            return
        if earlier := self._unsettled.pop(event.requests, None):  # Format 1 lists a request again.
            self._settle(*earlier)
        self._unsettled[event.requests] = engine, event

    def _resumed(self, event: Resumed) -> None:
        if execution := self._unsettled.pop(event.requests, None):
            sound = len(event.late_us) == len(event.requests)
            self.malformed += not sound
            self._settle(*execution, event.late_us if sound else ())

    def _dropped(self, event: Dropped) -> None:
        self.examples.setdefault(event.reason, event.request)
        if event.request == self._wanted:
            self._unsettled.clear()
            self.found = dropped(self.names[event.engine], event)

    def _hindered(self, event: Delayed | Refused) -> None:
        self._history.happened(self.names[event.engine], event)

    def _settle(self, engine: str, event: Inferred, late_us: tuple[int, ...] = ()) -> None:
        settled = event, late_us or (0,) * len(event.requests)
        if self._wanted is None:
            self._settled[engine].append(settled)
        else:
            self.found = Table(engine, [settled]).request(event.requests.index(self._wanted))

    def _add_up(self, seq: float) -> None:
        """No ``Resumed`` is expected any more for an execution from before this event."""
        for engine, event in [*takewhile(lambda it: it[1].seq < seq, self._unsettled.values())]:
            del self._unsettled[event.requests]
            self._settle(engine, event)
        for engine, settled in self._settled.items():
            table = Table(engine, settled)
            entry(self.tails, engine, Tail, MAX_ENGINES).add(table)
            if self._also:
                self._also(table)
        self._settled.clear()
        self._due = TABLE
        self._investigate()

    def _investigate(self) -> None:
        kept = [request for tail in self.tails.values() for request in tail.kept()]
        if self.found:
            kept.append(self.found)
        for request in kept:
            if request.evidence is None and request in self._seen:
                request.evidence = evidence_for(request, self._history)
        self._seen = set(kept)
