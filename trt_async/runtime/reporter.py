"""Puts on record how each of an engine's requests ended, and what its time was spent on.

The dispatcher calls a ``Reporter`` under its lock.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import inf
from time import perf_counter
from typing import Any, Literal, cast

from trt_async.errors import InvalidInput, OutOfMemory
from trt_async.events import Delayed, Dropped, Inferred, Parts, Resumed, Shape, Status
from trt_async.events.latency import added, fitted
from trt_async.execution.job import Job, Spent
from trt_async.execution.timer import split_job
from trt_async.owners import Journal
from trt_async.owners.journal import scrub
from trt_async.recording.bridge import GATHER
from trt_async.recording.monitor import STALL, Monitor
from trt_async.runtime.delays import (
    Cause,
    Delay,
    Delays,
    freeze_beside,
    split_wait,
    split_waits,
    with_freeze,
)
from trt_async.scheduling.actions import Drop, Resolve, Run, Task, TaskKind
from trt_async.scheduling.engine import EngineScheduler
from trt_async.tensors.call import Call

_OK = Status.OK  # To look up a member of an enum is slow.
_STATUS = {OutOfMemory: Status.OUT_OF_MEMORY, InvalidInput: Status.INVALID_ARGUMENT}
_UNNOTICED = GATHER + STALL  # A freeze can begin this long before the monitor thinks it did.
_COMPILING = (TaskKind.SAMPLE, TaskKind.CAPTURE, TaskKind.WARM)  # Each keeps its lane from serving.


class Waking:
    """Times the return of an execution's callers, on any threads. The last one reports."""

    __slots__ = ("_emit", "_ended", "_event", "_left", "late")

    def __init__(self, journal: Journal, event: Inferred, ended: float, sleepers: int) -> None:
        self.late = dict.fromkeys(event.requests, 0)
        self._emit = journal.emit
        self._event = event
        self._ended = ended
        self._left = list(range(sleepers))  # To pop is atomic, so only one gets the 0.

    def resumed(self, request: int) -> None:
        self.late[request] = int((perf_counter() - self._ended) * 1e6)
        if not self._left.pop():
            self._emit(Resumed(self._event.engine, self._event.requests, (*self.late.values(),)))


class Reporter:
    def __init__(self, journal: Journal, monitor: Monitor, schedule: EngineScheduler) -> None:
        self.paused = 0.0  # Since when the engine has waited for memory, if it does.
        self._journal = journal
        self._emit = journal.emit
        self._monitor = monitor
        self._schedule = schedule
        self._engine = schedule.id
        self._delays = Delays()
        self._tasks: dict[Task, float] = {}  # Those that occupy a lane, and since when.
        self._last_end = 0.0

    # Requests

    def resolved(
        self, resolve: Resolve, lane: int, job: Job, running: Collection[Job], awake: bool
    ) -> None:
        """``awake`` says that the batch's only caller is polling, and need not be woken."""
        batch, error, now = resolve.batch, resolve.error, resolve.now
        calls: list[Any] = resolve.requests
        run_us = int((now - batch.started) * 1e6)
        if isinstance(error, OutOfMemory):
            parts = Parts(memory=run_us)
            # With nothing in the queue, nothing would end the wait.
            if self._schedule.recovery.paused and self._schedule.queue.size:
                self.paused = self.paused or now
        else:
            parts = self._spent(job, now, run_us)
        before = self._before(calls, batch.started, running)
        ids, queued, sizes, priorities = [], [], [], []
        labelled, sleepers = False, 0
        for call in calls:
            waited, priority = int((call.started - call.arrived) * 1e6), call.priority
            if call.targets is None:
                ids.append(call.id)
                queued.append(waited)
                sizes.append(call.rows)
                priorities.append(priority and bounded(priority))
                labelled = labelled or call.context is not None
                sleepers += not call.exempt
            else:
                ids += call.members
                queued += [waited] * (count := call.count)
                sizes += [call.rows // count] * count
                priorities += [bounded(priority)] * count
                labelled = labelled or call.labels is not None
        if before and len(ids) > len(calls):
            before = tuple([p for p, call in zip(before, calls, strict=True) for _ in call.ids])
        others: Sequence[Call] = ()
        if len(calls) < len(job.parts):
            ended = set(calls)
            others = [call for call, _, _ in job.parts if call not in ended]
        event = Inferred(
            self._engine,
            lane,
            "replay" if job.replayed else "enqueue",
            tuple(ids),
            tuple(queued),
            run_us,
            tuple([each for call in calls for each in call.contexts]) if labelled else (),
            _OK if error is None else _STATUS.get(type(error), Status.RUNTIME_ERROR),
            "" if error is None else scrub(str(error)),
            tuple([each for call in others for each in call.ids]) if others else (),
            tuple(sizes),
            tuple(priorities),
            job.layout.given_shapes,
            parts,
            before,
        )
        self._emit(event)
        for call in others:
            call.earlier = added([call.earlier or Parts(), parts])
        waking = Waking(self._journal, event, now, sleepers) if sleepers and not awake else None
        for call in calls:
            call.record, call.waking = event, waking
        self._last_end = now

    def audited(self, batch: Run, spent: Spent, now: float) -> None:
        """For its requests, an audit is like an earlier execution. What it spends on comparing is
        left over, and so counts as their wait in the queue."""
        times = (spent.compile, spent.memory, spent.copy, spent.gpu)
        parts = Parts(0, *[max(int(seconds * 1e6), 0) for seconds in times])
        calls: list[Any] = [call for call, _, _ in batch.parts]
        for call in calls:
            call.earlier = added([call.earlier or Parts(), parts])
        for cause, seconds in (("compile", spent.compile), ("memory", spent.memory)):
            if seconds >= 1e-3:  # It has held up its lane, too.
                share = self._lane_share * seconds / (now - batch.started)
                self._delays.add(Delay(cast(Cause, cause), batch.started, now, share))

    def dropped(self, drop: Drop, jobs: Collection[Job]) -> None:
        call: Any = drop.request
        parts = None
        if not call.running or drop.reason == "expired":  # Or else its batch has yet to tell.
            if drop.now > self._monitor.overdue:
                self._monitor.check()
            delays = self._delays_since(call.arrived, self._going_on(jobs))
            parts = self._waited(call, drop.now, delays)
        report_drop(self._emit, drop, parts)
        if self.paused and not self._schedule.queue.size:
            self.unpaused(drop.now)

    # What holds up the queue

    def unpaused(self, now: float) -> None:
        since, self.paused = self.paused, 0.0
        self._delayed("memory", since, now, 1, {})

    def paged_in(self, now: float) -> None:
        if (since := self._paged_out_since()) is not None:
            self._delayed("paging", since, now, 1, {})
        self.paused = 0.0

    def _paged_out_since(self) -> float | None:
        """Since when a request has waited for the engine's weights, if any does."""
        residence, queue = self._schedule.residence, self._schedule.queue
        if residence.is_resident or not queue.size:
            return None
        return max(residence.left, min([first.arrived for first in queue.order.firsts()]))

    def task_began(self, task: Task) -> None:
        if task.kind in _COMPILING:
            self._tasks[task] = perf_counter()

    def task_ended(self, task: Task, now: float) -> None:
        since, schedule = self._tasks.pop(task, None), self._schedule
        # Those who waited for it may since have been given another lane.
        if since and (schedule.queue.size or schedule.running or self._last_end > since):
            layout: Any = task.bucket
            self._delayed("compile", since, now, self._lane_share, layout.given_shapes)

    def revisited(self, asked: float, now: float) -> None:
        """The scheduler had left it to the loop to start the next batch."""
        since, schedule = max(asked, self._last_end), self._schedule
        if now - since >= STALL and schedule.queue.size and not (schedule.running or self._tasks):
            self._delays.add(Delay("loop", since, now, 1))

    def _delayed(
        self,
        cause: Literal["compile", "memory", "paging"],
        start: float,
        end: float,
        share: float,
        shapes: dict[str, Shape],
    ) -> None:
        self._delays.add(Delay(cause, start, end, share))
        self._emit(Delayed(self._engine, cause, max(int((end - start) * 1e6), 0), shapes))

    def _going_on(self, jobs: Collection[Job]) -> Iterator[Delay]:
        """The delays that have not ended."""
        if self.paused:
            yield Delay("memory", self.paused, inf, 1)
        if not self._schedule.residence.is_resident:
            yield Delay("paging", self._schedule.residence.left, inf, 1)
        compiling = [job.started for job in jobs if job.compiling]
        for since in (*self._tasks.values(), *compiling):
            yield Delay("compile", since, inf, self._lane_share)

    @property
    def _lane_share(self) -> float:
        return 1 / max(len(self._schedule.instances.open), 1)

    # Splitting the time

    def _spent(self, job: Job, now: float, run_us: int) -> Parts:
        """With the effects of a freeze on it, and its own on the queue."""
        start, parts = now - run_us / 1e6, split_job(job, now, run_us)
        if now > self._monitor.overdue:
            self._monitor.check()
        if now - start < STALL and not parts.compile:
            return parts
        # A freeze costs nothing if the GPU was working from before it until after it.
        frozen, on_host = 0.0, (run_us - parts.gpu) / 1e6 + _UNNOTICED
        for began, ended in self._monitor.freezes:
            if start + on_host < began and ended < now - on_host:
                self._delays.add(Delay("queue", began, ended, self._lane_share))
            else:
                frozen += max(min(ended, now) - max(began, start), 0)
        if frozen:
            # Its own time has the freeze.
            usual = 0 if job.unmeasured else job.layout.seconds * job.steps
            parts = with_freeze(parts, int(frozen * 1e6), int(usual * 1e6))
        for cause in ("compile", "memory", "loop"):  # They held up its lane, too.
            if (us := getattr(parts, cause)) >= (STALL * 1e6 if cause == "loop" else 1000):
                self._delays.add(Delay(cause, start, now, self._lane_share * us / run_us))
        return parts

    def _before(self, calls: list[Call], start: float, jobs: Collection[Job]) -> tuple[Parts, ...]:
        """Nothing, in the usual case that they only waited their turn."""
        arrived, freezes = start, self._monitor.freezes
        going_on = [*self._going_on(jobs)] if jobs or self._tasks or self.paused else ()
        for call in calls:
            if call.started != start:  # It has been in an earlier execution.
                delays = self._delays_since(min([each.arrived for each in calls]), going_on)
                return tuple([self._waited(each, start, delays) for each in calls])
            if call.arrived < arrived:
                arrived = call.arrived
        frozen = freezes and arrived < freezes[-1][1]
        if arrived == start or not (going_on or frozen or arrived < self._delays.latest):
            return ()
        delays = [delay for delay in self._delays_since(arrived, going_on) if delay.start < start]
        return split_waits([call.arrived for call in calls], start, delays) if delays else ()

    def _delays_since(self, start: float, going_on: Iterable[Delay] = ()) -> list[Delay]:
        delays, share = [*self._delays.since(start), *going_on], self._lane_share
        freezes = self._monitor.freezes
        return delays + [freeze_beside(a, b, delays, share) for a, b in freezes if b > start]

    def _waited(self, call: Call, end: float, delays: list[Delay]) -> Parts:
        own = call.earlier and fitted(call.earlier, int((end - call.started) * 1e6))
        return split_wait(call.arrived, end, delays, own, self._lane_share)


def report_drop(emit: Callable[[Dropped], object], drop: Drop, parts: Parts | None = None) -> None:
    call: Any = drop.request
    waited = int(((call.started or drop.now) - call.arrived) * 1e6)
    about = (waited, call.rows // call.count, bounded(call.priority), parts)
    for number, context in zip(call.ids, call.contexts, strict=True):
        call.record = Dropped(drop.engine, number, drop.reason, context, *about)
        emit(call.record)


def bounded(priority: int) -> int:
    """A priority is any integer, but those who read the log have 64 bits for it."""
    return max(-(2**63), min(priority, 2**63 - 1))
