"""Follows one run's requests until their callers resume, and keeps the slowest with their evidence.

Executions are filed on a page as they are read, and added up all at once when it is full. One that
has no ``Resumed`` yet may get it much later or never, so it waits for several more pages.

The search for evidence is the only step whose cost depends on the depth of the queue. It is made
only for a request that is still among the slowest a page later, so rising latencies cost nothing.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from trt_async.analysis.audits import AuditTotals
from trt_async.analysis.evidence import evidence_for
from trt_async.analysis.history import History, Page
from trt_async.analysis.measures import MAX_ENGINES, clip, entry
from trt_async.analysis.pipelines import Pipelines
from trt_async.analysis.tail import Tail
from trt_async.analysis.times import Request, Table, dropped
from trt_async.events import (
    STAGE_KEY,
    Audited,
    Delayed,
    Dropped,
    EngineClosed,
    EngineOpened,
    Inferred,
    InstanceChanged,
    LoopStalled,
    Mismatched,
    PipelineEnded,
    Refused,
    Resumed,
    RunStarted,
    Status,
)
from trt_async.gates.names import Names
from trt_async.gates.run import Handlers

# A page is measured in requests, so that large batches cannot make it large.
_PAGE = 8192
_EXECUTION = 4  # An execution takes about as much memory as this many of its requests.
_PATIENCE = 5  # Pages. Workers can empty two full queues before a stalled loop resumes a caller.
_REMEMBERED = 2 * (_PATIENCE + 1)  # Those requests may have waited behind as many again.


class Timing:
    """With ``wanted``, it follows only the request of that id. ``also`` sees every table."""

    def __init__(
        self, wanted: int | None = None, also: Callable[[Table], None] | None = None
    ) -> None:
        self.names = Names(clip)
        self.tails: dict[str, Tail] = {}  # Of answered requests, by engine.
        self.audits: dict[str, AuditTotals] = {}  # By engine.
        self.found: Request | None = None
        self.examples: dict[str, int] = {}  # A request that got no answer, for each reason.
        self.unsplit = False  # The log does not split some execution's time.
        self.malformed = 0  # Executions whose lists differ in length.
        self._wanted = wanted
        self._also = also
        self._history = History(_REMEMBERED)
        self._page: Page = defaultdict(list)
        self._waiting: deque[Page] = deque()
        self._room = _PAGE
        self._late: dict[tuple[int, ...], tuple[int, ...]] = {}  # By an execution's requests.
        self._seen: set[Request] = set()  # Those that were among the slowest a page ago.
        self.pipelines = Pipelines(wanted, self._late)

    def handlers(self) -> Handlers:
        return {
            RunStarted: self._started,
            EngineOpened: self.names.opened,
            EngineClosed: self.names.closed,
            Inferred: self.inferred,
            Resumed: self._resumed,
            Dropped: self._dropped,
            LoopStalled: self._stalled,
            PipelineEnded: self.pipelines.ended,
            InstanceChanged: self.pipelines.instance_changed,
            Delayed: self._hindered,
            Refused: self._hindered,
            Audited: self._audited,
            Mismatched: self._audited,
        }

    def inferred(self, event: Inferred) -> None:
        self.names.inferred(event)
        self._page[self.names[event.engine]].append(event)
        if event.context:
            self.pipelines.engine_ended(self.names[event.engine], event)
        self._room -= _EXECUTION + len(event.requests)
        if self._room <= 0:
            self._turn_page()
            self._investigate()

    def finish(self) -> None:
        """Add up what is left, and let go of the history."""
        self._turn_page()
        while self._waiting:
            self._add_up(self._waiting.popleft())
        self._seen = set(self._kept())
        self._investigate()
        self._history.clear()
        self.pipelines.forget()
        self._late.clear()

    def _started(self, event: RunStarted) -> None:
        self._history.shared_lanes = event.format >= 3

    def _resumed(self, event: Resumed) -> None:
        if len(self._late) > _PAGE * _PATIENCE:  # Only a log that lacks their executions gets here.
            self._late.clear()
        self._late[event.requests] = event.late_us

    def _dropped(self, event: Dropped) -> None:
        if STAGE_KEY in event.context:
            self.pipelines.engine_ended(self.names[event.engine], event)
        else:
            self.examples.setdefault(event.reason, event.request)
        if event.request == self._wanted:
            self._find(dropped(self.names[event.engine], event))

    def _stalled(self, event: LoopStalled) -> None:
        self._history.note("", event)
        self.pipelines.stalled(event)

    def _hindered(self, event: Delayed | Refused) -> None:
        self._history.note(self.names[event.engine], event)

    def _audited(self, event: Audited | Mismatched) -> None:
        engine = self.names[event.engine]
        entry(self.audits, engine, AuditTotals, MAX_ENGINES).add(event, engine)
        if isinstance(event, Audited):
            self._history.note(engine, event)

    def _turn_page(self) -> None:
        self.pipelines.settle()  # They need the lateness that is about to be used up.
        self._history.add(self._page)
        ready = self._waiting.popleft() if len(self._waiting) >= _PATIENCE else defaultdict(list)
        waiting: Page = defaultdict(list)
        for engine, executions in self._page.items():
            resumed, not_yet = ready[engine], waiting[engine]
            for event in executions:
                (resumed if event.requests in self._late else not_yet).append(event)
        self._page, self._room = defaultdict(list), _PAGE
        self._waiting.append(waiting)
        self._add_up(ready)

    def _add_up(self, page: Page) -> None:
        for engine, executions in page.items():
            self.unsplit = self.unsplit or not all(map(attrgetter("parts_us"), executions))
            if not (table := self._tabulate(engine, executions)):
                continue
            if self._wanted is not None:
                self._find(table.latest(self._wanted))
                continue
            entry(self.tails, engine, Tail, MAX_ENGINES).add(table)
            if self._also:
                self._also(table)

    def _tabulate(self, engine: str, executions: list[Inferred]) -> Table | None:
        """The answered requests of these executions, or those that ended with the wanted one."""
        events, lates, ok = [], [], Status.OK
        for event in executions:
            requests = event.requests
            late = self._late.pop(requests, None)
            if self._wanted is not None:
                if not requests or self._wanted not in requests:
                    continue
            elif event.status is not ok:
                if requests and event.parts_us:  # In format 1 they may yet be answered.
                    self.examples.setdefault("failed", requests[0])
                continue
            elif not requests:
                if event.others:
                    continue
                # A watched call counts as one request that has no id.
                event = replace(event, requests=(0,), queued_us=(0,))
            size = len(event.requests)
            late = late or (0,) * size
            if size == len(event.queued_us) == len(late) == (len(event.before_us) or size):
                events.append(event)
                lates.append(late)
            else:
                self.malformed += 1
        return Table(engine, events, lates) if events else None

    def _find(self, request: Request) -> None:
        """Format 1 lists a request in each of its executions, and the last listing is its end."""
        if not self.found or request.event.seq >= self.found.event.seq:
            self.found = request

    def _kept(self) -> list[Request]:
        slowest = [request for tail in self.tails.values() for request in tail.kept()]
        return [*([self.found] if self.found else slowest), *self.pipelines.engine_requests()]

    def _investigate(self) -> None:
        kept = self._kept()
        for request in kept:
            if request.evidence is None and request in self._seen:
                request.evidence = evidence_for(request, self._history)
        self._seen = set(kept)
