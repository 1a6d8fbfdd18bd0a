"""Finds what the log shows about each cause of one request's time, and puts it into sentences."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from statistics import median_low

from trt_async.analysis.history import History
from trt_async.analysis.measures import clip, counted, format_us
from trt_async.analysis.times import LOOP, QUEUE, UNDIVIDED, Request, main_cause
from trt_async.events import Audited, Delayed, Inferred, LoopStalled, Refused, Status
from trt_async.events.latency import CAUSES
from trt_async.gates.results import format_bytes

_NOTABLE = 0.2  # A cause with a smaller share than this gets no evidence, unless it is the largest.
_LISTED = 3
_LONGEST_STALL = 60  # Seconds before a request's arrival, in which to look for one.


def evidence_for(request: Request, history: History) -> list[str]:
    """Any audit comes first, and then the largest cause. This also sets ``after_stall`` and
    ``after_audit``."""
    case = _Case(request, history)
    request.after_stall = main_cause(request.times) == "queue" and case.stall is not None
    could_be_audit = main_cause(request.times) in ("queue", "copy", "gpu")
    request.after_audit = could_be_audit and request.us < 2 * case.audit_us
    times = dict(zip(CAUSES, request.times[:UNDIVIDED], strict=True))
    least = max(min(max(request.times), _NOTABLE * request.us), 1)
    causes = sorted((cause for cause in CAUSES if times[cause] >= least), key=lambda c: -times[c])
    found = [sentence for cause in causes for sentence in _FINDERS[cause](case)]
    found = [*case.audited(), *found]
    if causes and history.forgot(case.arrived):
        found.append("It took so long that the earliest executions are left out of these counts.")
    return found


class _Case:
    """One request's place in time. It ``started`` its last execution, or left the queue."""

    def __init__(self, request: Request, history: History) -> None:
        self.request, self.history = request, history
        event = request.event
        self.execution = event if isinstance(event, Inferred) else None
        self.ended = event.timestamp
        self.started = self.ended - (self.execution.run_us / 1e6 if self.execution else 0)
        self.resumed = self.ended + request.late_us / 1e6
        self.arrived = self.resumed - request.us / 1e6

    @cached_property
    def executions(self) -> list[tuple[str, Inferred]]:
        """Every engine's other executions, from its arrival to its end."""
        start, end, own = self.arrived, self.ended, self.request.event.seq
        return [
            (engine, other)
            for page in self.history.around(start, end)
            for engine, events in page.items()
            for other in events
            if start < other.timestamp < end + other.run_us / 1e6 and other.seq != own
        ]

    @cached_property
    def siblings(self) -> list[Inferred]:
        """Those of them that were its own engine's."""
        return [other for engine, other in self.executions if engine == self.request.engine]

    @cached_property
    def stall(self) -> LoopStalled | None:
        """One that explains its time in the queue. What a stall holds back all arrives at its end,
        and takes no longer to clear than it took to gather, unless the engine cannot keep up."""
        waited = self.request.times[QUEUE]
        stalls = [
            event
            for _, event in self.history.slowdowns(self.arrived - _LONGEST_STALL, self.arrived)
            if isinstance(event, LoopStalled)
            if max(waited / 2, (self.arrived - event.timestamp) * 1e6) <= event.lag_us
        ]
        return max(stalls, key=lambda event: event.lag_us, default=None)

    def delays(self, cause: str) -> list[Delayed]:
        return [
            event
            for engine, event in self.history.slowdowns(self.arrived, self.ended)
            if engine == self.request.engine and isinstance(event, Delayed) and event.cause == cause
        ]

    @cached_property
    def audits(self) -> list[Audited]:
        """Those of its engine, while it waited."""
        return [
            event
            for engine, event in self.history.slowdowns(self.arrived, self.started)
            if engine == self.request.engine and isinstance(event, Audited)
        ]

    @property
    def audit_us(self) -> float:
        """The most of its wait that any one of those took."""
        overlaps = [
            min(e.timestamp, self.started) - max(e.timestamp - e.audit_us / 1e6, self.arrived)
            for e in self.audits
        ]
        return 1e6 * max(overlaps, default=0)

    def audited(self) -> Iterator[str]:
        """An audit's time is spread over several causes, so it comes before any of those."""
        found = [
            (e.audit_us, f"Its engine audited a batch for {format_us(e.audit_us)} {_cite(e)}.")
            for e in self.audits
        ]
        if self.audit_us >= _NOTABLE * self.request.us:
            yield from _longest(found, "audit")

    def queue(self) -> Iterator[str]:
        request = self.request
        own = (request.id,)
        earlier = [
            (engine, other)
            for engine, other in self.executions
            if (engine == request.engine or self.history.shared_lanes)
            and other.timestamp - other.run_us / 1e6 < self.started
            and (other.requests or other.others != own)
        ]
        ahead = [other for engine, other in earlier if engine == request.engine]
        if ahead and self.stall:
            yield f"It came in the backlog after a stall. {_stall(self.stall)}"
        if ahead:
            yield from self._behind(ahead)
        else:
            yield "The log shows no other execution of its engine while it waited."
        if foreign := Counter(engine for engine, _ in earlier if engine != request.engine):
            yield f"Engines share their lanes, which ran {_by_engine(foreign)} while it waited."
        priorities = Counter(priority for _, other in earlier for priority in other.priorities)
        if priorities and request.priority is not None and not self.stall:
            theirs = _listed(f"{n:,} had priority {p}" for p, n in priorities.most_common())
            yield f"Its priority was {request.priority}. Of those ahead of it, {theirs}."

    def _behind(self, ahead: list[Inferred]) -> Iterator[str]:
        work = counted(len(ahead), "execution")
        if requests := sum(len(other.requests) for other in ahead):
            rows = sum(sum(other.rows) for other in ahead)
            # An engine that does not batch gives 1 for a request of any size.
            size = f" ({counted(rows, 'row')})" if rows > requests else ""
            work = f"{counted(requests, 'request')}{size} in {work}"
        yield f"It waited behind {work}."
        shared = Counter(n for other in ahead for n in other.others if n != self.request.id)
        for number, executions in shared.most_common(1):
            yield (
                f"Request {number}, which was split, retried or cancelled, took part in "
                f"{executions:,} of those executions."
            )

    def compile(self) -> Iterator[str]:
        runs = [("Its own execution", self.execution)] if self.execution else []
        runs += [("Another execution", other) for other in self.siblings]
        found = [
            _compilation(who, event.parts_us.compile, event)
            for who, event in runs
            if event.parts_us and event.parts_us.compile
        ]
        found += [_compilation("Its engine", e.delay_us, e) for e in self.delays("compile")]
        yield from _longest(found, "compilation") or ["The log does not say which shapes compiled."]

    def memory(self) -> Iterator[str]:
        waits = [
            (e.delay_us, f"Its engine waited {format_us(e.delay_us)} for memory {_cite(e)}.")
            for e in self.delays("memory")
        ]
        found, events = _longest(waits, "wait"), self.history.slowdowns(self.arrived, self.ended)
        if refusals := [(engine, e) for engine, e in events if isinstance(e, Refused)]:
            engine, first = refusals[0]
            purpose = ", ".join(filter(None, [clip(first.origin), engine if first.engine else ""]))
            size = format_bytes(min(max(first.size, 0), 2**63))
            found.append(
                f"The log has {counted(len(refusals), 'refused allocation')} in that time. The "
                f"first was of {size}{f' for {purpose}' if purpose else ''} {_cite(first)}: "
                f"{clip(first.diagnostic).rstrip('.')}."
            )
        if failed := sum(other.status is Status.OUT_OF_MEMORY for other in self.siblings):
            found.append(f"{counted(failed, 'execution')} of its engine ran out of memory.")
        yield from found or [
            "No allocation was refused, so the time went on allocating or pinning memory, or in "
            "an on_allocate handler."
        ]

    def paging(self) -> Iterator[str]:
        waits = [
            (e.delay_us, f"Its engine waited {format_us(e.delay_us)} to be paged in {_cite(e)}.")
            for e in self.delays("paging")
        ]
        yield from _longest(waits, "wait") or ["It ended before its engine was paged in."]
        others = Counter(name for name, _ in self.executions if name != self.request.engine)
        if others:
            yield f"Meanwhile the GPU ran {_by_engine(others)}."

    def copy(self) -> Iterator[str]:
        yield from self._against_the_usual("copy", "copying")

    def gpu(self) -> Iterator[str]:
        yield from self._against_the_usual("gpu", "on the GPU")
        # Its own lane runs one execution at a time, whatever the clock says.
        lane = self.execution and self.execution.lane
        beside = Counter(
            name for name, it in self.executions if it.timestamp > self.started and it.lane != lane
        )
        if beside and self.execution:
            yield f"It ran at the same time as {_by_engine(beside)}."

    def loop(self) -> Iterator[str]:
        events = self.history.slowdowns(self.arrived, self.resumed)
        stalls = [(e.lag_us, _stall(e)) for _, e in events if isinstance(e, LoopStalled)]
        yield from _longest(stalls, "stall") or [
            "No stall of the event loop was logged then, so it waited behind other tasks, or for "
            "the GIL."
        ]
        if (late := self.request.late_us) >= _NOTABLE * self.request.times[LOOP]:
            yield f"Its caller resumed {format_us(late)} after the execution had ended."

    def _against_the_usual(self, cause: str, doing: str) -> Iterator[str]:
        request, event = self.request, self.execution
        earlier = sum(request.id in other.others for other in self.siblings)
        if earlier:
            size = f" of its {request.rows:,} rows" if (request.rows or 0) > 1 else ""
            yield f"The work{size} took {counted(earlier + bool(event), 'execution')}."
        if event and event.parts_us:
            inputs = f", of {_shapes(event.shapes)}," if event.shapes else ""
            spent = format_us(getattr(event.parts_us, cause))
            yield f"Its {'last ' * bool(earlier)}execution{inputs} spent {spent} {doing}."
            alike = [
                getattr(other.parts_us, cause)
                for page in self.history.around(self.ended, self.ended)
                for other in page.get(request.engine, ())
                if other.shapes == event.shapes and other.parts_us and other.seq != event.seq
            ]
            if alike:
                usual, sample = format_us(median_low(alike)), counted(len(alike), "other execution")
                yield f"The usual for those shapes is {usual}, which is the median of {sample}."


_FINDERS: dict[str, Callable[[_Case], Iterator[str]]] = {c: getattr(_Case, c) for c in CAUSES}


def _compilation(who: str, us: int, event: Delayed | Inferred) -> tuple[int, str]:
    shapes = f" for {_shapes(event.shapes)}" if event.shapes else ""
    return us, f"{who} spent {format_us(us)} compiling{shapes} {_cite(event)}."


def _stall(event: LoopStalled) -> str:
    until = f"{datetime.fromtimestamp(event.timestamp, UTC):%H:%M:%S.%f}"[:-3]
    stall = f"The event loop stalled for at least {format_us(event.lag_us)}, until {until} UTC"
    if not event.every_thread:
        return f"{stall} {_cite(event)}."
    why = "Threads waited too, so one call, a garbage collection or busy threads held the GIL."
    return f"{stall} {_cite(event)}. {why}"


def _cite(event: Audited | Delayed | Inferred | LoopStalled | Refused) -> str:
    return f"(event {event.seq})"


def _shapes(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return _listed(clip(f"{name} {list(shape)}") for name, shape in shapes.items())


def _listed(items: Iterable[str]) -> str:
    *first, last = items
    if len(first) > _LISTED:
        first, last = first[:_LISTED], f"{len(first) + 1 - _LISTED:,} more"
    return f"{', '.join(first)} and {last}" if first else last


def _by_engine(executions: Counter[str]) -> str:
    return _listed(f"{counted(n, 'execution')} of {name}" for name, n in executions.most_common())


def _longest(found: list[tuple[int, str]], noun: str) -> list[str]:
    """The sentences about the longest few, and one more for all the rest."""
    found = sorted(found, key=lambda it: -it[0])
    sentences = [sentence for _, sentence in found[:_LISTED]]
    if rest := found[_LISTED:]:
        total = format_us(sum(us for us, _ in rest))
        sentences.append(f"{counted(len(rest), f'shorter {noun}')} took {total} more.")
    return sentences
