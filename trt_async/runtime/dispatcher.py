"""Tells the scheduler what has happened, and has its actions performed. Any thread may call it.

Every event is dealt with in two parts:

1. Under the one lock, the scheduler decides, and whatever only appends to a queue is done: events
   go to the log and work goes to workers. So both are in the order in which they were decided.
2. Outside the lock, batches are launched (``jobs.py``) and callers are woken.

Nothing under the lock waits, calls CUDA or runs the user's code. The collector and signal handlers
can still run there, so whatever they call hands its work to the janitor instead of taking the lock.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, cast

from trt_async._worker import janitor
from trt_async.errors import Closed, Error, OutOfMemory, copy_of
from trt_async.events import Declined, DeviceFailed, GraphEvicted
from trt_async.execution.device import Device
from trt_async.execution.instance import Instance
from trt_async.execution.job import AT_ONCE, AT_ONCE_IF_FULL, AT_ONCE_IF_LONE, Job, drop_tracebacks
from trt_async.execution.lane import size_class
from trt_async.execution.options import Options
from trt_async.owners.journal import scrub
from trt_async.recording.recording import Recording
from trt_async.runtime.auditor import Findings
from trt_async.runtime.jobs import SPIN, Flight, Jobs
from trt_async.runtime.nvtx import Ranges
from trt_async.runtime.replica import Replica
from trt_async.runtime.reporter import Reporter, report_drop
from trt_async.runtime.served import Served
from trt_async.runtime.tasks import BESIDE_LANES, perform
from trt_async.runtime.waiters import Afterwards, Waiters
from trt_async.scheduling import actions
from trt_async.scheduling.actions import Action
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import STARTED
from trt_async.tensors.call import Call, CallPart, Signal
from trt_async.tensors.layout import Layout
from trt_async.tensors.unpadded import without_padding

SAMPLE_INTERVAL = 1.0  # Seconds between samples of device memory, while there are requests.

_LONGEST_SLEEP = 3600.0  # Some clocks overflow on a very long timeout.

#: What is left to do once the lock has been released.
Later = list[partial[Any]]


class Dispatcher:
    def __init__(
        self, device: Device, waiters: Waiters, recording: Recording, ranges: Ranges | None
    ) -> None:
        self.ranges = ranges
        self.scheduler = Scheduler()
        self.lock = threading.Lock()
        self._device = device
        self._waiters = waiters
        self._monitor, self._watch_while = recording.monitor, recording.watch_while
        self._emit = device.journal.emit
        self._served: dict[int, Served] = {}
        self._wakeups: list[Signal] = []  # What the actions in hand have called for.
        self._calls = 0  # Those that have been submitted to any engine, and have not ended.
        self._polling: Call | None = None  # The only call, while it polls for its own end.
        self._next_sample = 0.0
        self._handlers: dict[type, Callable[[Any, Later], None]] = {
            actions.Run: self._on_run,
            actions.Audit: self._on_audit,
            actions.RunUnpadded: self._on_run_unpadded,
            actions.Resolve: self._on_resolve,
            actions.Split: self._on_split,
            actions.Task: self._on_task,
            actions.Page: self._on_page,
            actions.Discard: self._on_discard,
            actions.Evicted: self._on_evicted,
            actions.Drop: self._on_drop,
            actions.Notify: self._on_notify,
            actions.Decline: self._on_decline,
            actions.Revisit: self._on_revisit,
            actions.TearDown: self._on_tear_down,
            actions.Fault: self._on_fault,
        }
        # Whoever calls these also starts and ends the jobs of others.
        self.step = waiters.defer_ctrl_c(self._step)
        self.run = waiters.defer_ctrl_c(self._run)
        self.submit_all = waiters.defer_ctrl_c(self._submit_all)
        self.jobs = Jobs(device, waiters, self.scheduler, self.lock, self.step, self._give_up)
        self.poll = waiters.defer_ctrl_c(self._poll_all)
        waiters.has_work = self._has_work

    def serve(self, replica: Replica, options: Options) -> Served:
        loaded = replica.loaded
        lanes = size_class(loaded.model.scratch_size)
        limits = options.for_scheduler(loaded.slot_layout, lanes, replica.weights.size)
        with self.lock:
            schedule = self.scheduler.add_engine(replica.id, limits)
            instances = dict(zip(schedule.instances.open, replica.instances, strict=True))
            reporter = Reporter(self._device.journal, self._monitor, schedule)
            served = self._served[replica.id] = Served(schedule, replica, reporter, instances)
        replica.closed.add_callback(partial(self.step, self._closed, served))
        self.step(self.scheduler.load_ended, replica.id)
        return served

    def _step(self, event: Callable[..., Sequence[Action]], *arguments: object) -> None:
        """``event`` is called with the arguments, and then the time."""
        later = None
        try:
            with self.lock:
                later = self._begin(event(*arguments, perf_counter()))
            for rest in later:
                rest()
        except BaseException as error:
            self._give_up(error, later)
            raise

    def _begin(self, decided: Sequence[Action]) -> Later:
        later: Later = []
        for action in decided:
            self._handlers[type(action)](action, later)
        if self._wakeups:
            later.append(partial(self._waiters.wake, self._wakeups))
            self._wakeups = []
        return later

    def _has_work(self) -> bool:
        return self._calls > 0

    def _poll_all(self) -> None:
        try:
            self.jobs.launch_copied()
        except BaseException as error:
            self._give_up(error)
            raise
        self.jobs.poll()

    # A call, on its caller's task or thread

    async def _run(self, served: Served, call: Call) -> None:
        """Return when the call has its outputs, or raise."""
        try:
            if flight := self._arrive(served, call):
                await self._poll(call, flight)
            if not call.ended:
                await self.wait(served, call)
        except BaseException as error:
            call.wakeup = None
            # The collector may be closing this coroutine, on a thread that holds the lock.
            self.cancel_all(served, [call], soon=isinstance(error, GeneratorExit))
            raise
        finally:
            if call.waking is not None:
                call.waking.resumed(call.id)
        if call.error is not None:
            call.raise_error()

    async def wait(self, served: Served, call: Call) -> None:
        """Return when the call has ended, or has generated a step that is unread. To cancel this
        leaves the call as it is."""
        unread = call.feedback and call.feedback.unread
        while not (call.ended or unread):
            # The wakeup is in place before the last look, and whoever ends the call looks for a
            # wakeup afterwards. So either the end is seen, or the wakeup is set.
            call.wakeup = wakeup = self._waiters.new_wakeup()
            seconds = None if call.deadline == inf else self._time_left(served, call)
            if not (call.ended or unread):
                await wakeup.wait(seconds)
            call.wakeup = None

    def _arrive(self, served: Served, call: Call) -> Flight | None:
        """Submit a call. If it is the only one and has started, return its job for it to poll."""
        schedule, flight, later = served.schedule, None, None
        try:
            if self.jobs.copying:
                self.jobs.launch_copied()
            with self.lock:
                if schedule.refusal is None:
                    served.calls.add(call)
                    self._calls += 1
                if decided := self.scheduler.submit(schedule, call, perf_counter()):
                    if self._calls == 1 == len(decided) and type(run := decided[0]) is actions.Run:
                        flight, self._polling = self._flight(run), call
                    else:
                        later = self._begin(decided)
            self._watch_while(self._has_work)  # A freeze can begin while its rows are copied.
            if flight:
                self.jobs.start(flight, polled=True)
            for rest in later or ():
                rest()
        except BaseException as error:
            self._give_up(error, later)
            raise
        return flight

    async def _poll(self, call: Call, flight: Flight) -> None:
        """To be woken would take longer than a small request does."""
        jobs = self.jobs
        while flight in jobs.launched:
            await self._waiters.checkpoint()
            jobs.poll(SPIN)
            if call.ended:
                return
            if self._calls > 1 or not jobs.is_worth_polling(flight):
                break
        with self.lock:
            self._stop_polling(call)

    def _stop_polling(self, call: Call) -> None:
        if self._polling is call:
            self._polling = None
            self.jobs.watch()

    def _submit_all(self, served: Served, calls: list[Call]) -> None:
        """For calls that nobody is waiting for yet."""
        if calls:
            self.step(self._accept_all, served, calls)
            self._watch_while(self._has_work)

    def _accept_all(self, served: Served, calls: list[Call], now: float) -> Sequence[Action]:
        if served.schedule.refusal is None:
            served.calls.update(calls)
            self._calls += len(calls)
        return self.scheduler.submit_all(served.schedule, calls, now)

    def submit_bundles(self, served: Served, bundles: Sequence[Call]) -> None:
        """Each ends by setting its wakeup."""
        for bundle in bundles:
            self.step(self._accept, served, bundle)
        self._waiters.expect_work()
        self._watch_while(self._has_work)

    def _accept(self, served: Served, call: Call, now: float) -> Sequence[Action]:
        if served.schedule.refusal is None:
            served.calls.add(call)
            self._calls += 1
        return self.scheduler.submit(served.schedule, call, now)

    def _time_left(self, served: Served, call: Call) -> float | None:
        """One that has started can go back to the queue, but only before its deadline."""
        seconds = call.deadline - perf_counter()
        if seconds <= 0:
            if call.state is STARTED:
                return None
            self.step(self.scheduler.expire, served.schedule, call)
        return min(max(seconds, 0), _LONGEST_SLEEP)

    def cancel_all(self, served: Served, calls: list[Call], *, soon: bool = False) -> None:
        """``soon`` is for a thread that may hold the lock."""
        if soon:
            janitor().submit(partial(self.step, self._cancel, served, calls))
        else:
            self.step(self._cancel, served, calls)

    def _cancel(self, served: Served, calls: list[Call], now: float) -> Sequence[Action]:
        calls = calls.copy()
        for call in calls:
            call.error = None
            if call.following is not None:  # A reader that is behind does not know of it yet.
                calls.append(call.following)
        return self.scheduler.cancel(served.schedule, [c for c in calls if c in served.calls], now)

    # The actions, under the lock

    def _on_run(self, batch: actions.Run, later: Later) -> None:
        later.append(partial(self.jobs.start, self._flight(batch)))

    def _on_run_unpadded(self, run: actions.RunUnpadded, later: Later) -> None:
        flight = self._flight(run.batch)
        ((call, first, rows),) = flight.job.parts
        if call.is_padded:
            flight.job.parts = [(without_padding(call), first, rows)]
        later.append(partial(self.jobs.start, flight))

    def _on_audit(self, audit: actions.Audit, later: Later) -> None:
        served = self._served[audit.batch.engine]
        instance = served.instances[audit.batch.instance]
        instance.submit(partial(self._audit, served, instance, audit))

    def _audit(self, served: Served, instance: Instance, audit: actions.Audit) -> None:
        batch = audit.batch
        layout, parts = cast(Layout, batch.bucket), cast(list[CallPart], batch.parts)
        findings = served.replica.auditor.audit(instance, layout, parts, audit.runs)
        batch.instance.largest_buffer = instance.largest_buffer
        if isinstance(findings.error, OutOfMemory) and self._device.outputs.flush():
            self.step(self.scheduler.freed)
        self.step(self._audited, served, batch, findings)

    def _audited(
        self, served: Served, batch: actions.Run, findings: Findings, now: float
    ) -> Sequence[Action]:
        # The error's traceback leads back to the findings, and to the callers' inputs.
        error, findings.error = findings.error, None
        if batch.engine not in self._served:  # After an interrupt, teardown has not waited.
            return ()
        if error:
            self._flight(batch).job.spent = findings.spent
            return self.scheduler.finished(batch, error, 0.0, now)
        served.reporter.audited(batch, findings.spent, now)
        unpadded = served.replica.auditor.unpadded.of if findings.mismatch else None
        return self.scheduler.audited(batch, unpadded, now)

    def _flight(self, batch: actions.Run) -> Flight:
        layout: Any = batch.bucket
        parts: Any = batch.parts
        served = self._served[batch.engine]
        instance = served.instances[batch.instance]
        lane, replayed = instance.lane, layout in instance.replays
        stream = lane.urgent_stream if batch.urgent and replayed else lane.stream
        call, _, rows = parts[0]
        if self._calls == 1 and call.rows == rows:
            at_once = AT_ONCE_IF_LONE
        else:
            at_once = AT_ONCE if layout.rows < call.group.capacity else AT_ONCE_IF_FULL
        job = served.jobs[batch] = Job(layout, parts, stream, replayed, batch.started, at_once)
        job.unmeasured, job.steps, job.heavy = not layout.seconds, batch.steps, batch.heavy
        if served.reporter.paused and not served.schedule.recovery.paused:
            served.reporter.unpaused(batch.started)
        if self.ranges:
            rows = sum(rows for _, _, rows in parts)
            job.end_range = self.ranges.begin(f"batch {served.replica.name}", rows)
        return Flight(batch, job, instance, served.schedule)

    def _on_resolve(self, resolve: actions.Resolve, later: Later) -> None:
        batch, error = resolve.batch, resolve.error
        calls: list[Any] = resolve.requests
        served = self._served[batch.engine]
        job, lane = served.jobs.pop(batch), served.instances[batch.instance].lane.id
        if awake := len(calls) == 1 and calls[0] is self._polling:
            self._polling = None
        served.reporter.resolved(resolve, lane, job, served.jobs.values(), awake)
        if job.end_range:
            job.end_range()
        if error is None:
            served.calls.difference_update(calls)
            self._calls -= len(calls)
            if job.steps > 1:
                self._number_following(served, calls)
            for call in calls:
                call.ended = True
                if (wakeup := call.wakeup) is not None:
                    self._wakeups.append(wakeup)
        else:
            if any(call.feedback for call in calls):
                drop_tracebacks(error)
            for call in calls:
                self._end(served, call, copy_of(error) if batch.parts[1:] else error)
        if resolve.now > self._next_sample:
            self._sample(served, resolve.now)

    def _number_following(self, served: Served, calls: list[Call]) -> None:
        """The scheduler has taken them in already."""
        for call in calls:
            if call.following is not None:
                call.following.id = self._device.journal.new_id("request")
                served.calls.add(call.following)
                self._calls += 1

    def _on_split(self, split: actions.Split, later: Later) -> None:
        self._served[split.engine].calls.add(cast(Call, split.part))
        self._calls += 1

    def _sample(self, served: Served, now: float) -> None:
        self._next_sample = now + SAMPLE_INTERVAL
        served.replica.worker.submit(self._device.sample)

    def _on_drop(self, drop: actions.Drop, later: Later) -> None:
        call: Any = drop.request
        if served := self._served.get(drop.engine):
            served.reporter.dropped(drop, served.jobs.values())
        else:
            report_drop(self._emit, drop)
        self._end(served, call, drop.error)

    def _end(self, served: Served | None, call: Call, error: Error | None) -> None:
        if served is not None and call in served.calls:
            served.calls.remove(call)
            self._calls -= 1
        self._stop_polling(call)
        call.error, call.ended = error, True
        if (wakeup := call.wakeup) is not None:
            self._wakeups.append(wakeup)

    def _on_task(self, task: actions.Task, later: Later) -> None:
        served = self._served[task.engine]
        served.reporter.task_began(task)
        beside = task.kind in BESIDE_LANES
        worker = served.replica.worker if beside else served.instances[task.instance]
        worker.submit(partial(self._perform, served, task))

    def _perform(self, served: Served, task: actions.Task) -> None:
        self.step(self._task_ended, served, task, *perform(served, task, self.ranges))

    def _task_ended(
        self, served: Served, task: actions.Task, error: Error | None, seconds: float, now: float
    ) -> Sequence[Action]:
        served.reporter.task_ended(task, now)
        return self.scheduler.task_ended(task, error, seconds, now)

    def _on_page(self, page: actions.Page, later: Later) -> None:
        served = self._served[page.engine]
        served.replica.worker.submit(partial(self._page, served, page))

    def _page(self, served: Served, page: actions.Page) -> None:
        mapped = partial(self.step, self.scheduler.mapped, page)
        self.step(self._paged, served, page, served.replica.page(page, mapped))

    def _paged(
        self, served: Served, page: actions.Page, error: Error | None, now: float
    ) -> Sequence[Action]:
        if not (page.out or error):
            served.reporter.paged_in(now)
        return self.scheduler.paged(page, error, now)

    def _on_discard(self, discard: actions.Discard, later: Later) -> None:
        self._served[discard.engine].replica.discard_soon(discard.draft)

    def _on_evicted(self, evicted: actions.Evicted, later: Later) -> None:
        self._emit(GraphEvicted(evicted.engine, cast(Layout, evicted.bucket).shapes))

    def _on_notify(self, notify: actions.Notify, later: Later) -> None:
        later.append(partial(notify.waiter.set, notify.error))

    def _on_decline(self, decline: actions.Decline, later: Later) -> None:
        self._emit(Declined(decline.engine, decline.what, scrub(decline.reason)))

    def _on_revisit(self, revisit: actions.Revisit, later: Later) -> None:
        again = partial(self.step, self._revisit, self._served[revisit.engine], perf_counter())
        self._wakeups.append(Afterwards(self._waiters, again))

    def _revisit(self, served: Served, asked: float, now: float) -> Sequence[Action]:
        served.reporter.revisited(asked, now)
        return self.scheduler.revisit(served.schedule, now)

    def _on_tear_down(self, action: actions.TearDown, later: Later) -> None:
        self._served[action.engine].replica.close_soon()

    def _on_fault(self, fault: actions.Fault, later: Later) -> None:
        self._emit(DeviceFailed(str(fault.error)))

    # Closing

    def close(self, served: Served, *, drain: bool) -> None:
        self.step(self._close, served, drain)

    def close_soon(self, served: Served, *, drain: bool) -> None:
        """For a thread that may hold the lock."""
        janitor().submit(partial(self.close, served, drain=drain))

    def _close(self, served: Served, drain: bool, now: float) -> Sequence[Action]:
        decided = self.scheduler.close(served.schedule, _is_closed(served), drain, now)
        self.jobs.watch(only=served.schedule)
        return decided

    def _closed(self, served: Served, now: float) -> Sequence[Action]:
        """Every lane has stopped, so a call that is left would otherwise wait for ever."""
        schedule = served.schedule
        refusal = schedule.refusal or _is_closed(served)
        left = [actions.Drop(schedule.id, c, "failed", copy_of(refusal), now) for c in served.calls]
        self._calls -= len(served.calls)
        served.calls.clear()
        served.jobs.clear()
        self.jobs.forget(schedule)
        del self._served[schedule.id]
        error = served.replica.closed.error or schedule.instances.unclaimed
        return [*left, *self.scheduler.closed(schedule, now), actions.Notify(served.closed, error)]

    def _give_up(self, cause: BaseException, unfinished: Later | None = None) -> None:
        """An exception has left the bookkeeping torn, as one from a signal's handler can. No more
        work is started, and every engine is torn down, which ends every call."""
        refusal = Closed(f"the engine was interrupted by {type(cause).__name__}, and has closed")
        with self.lock:
            for served in self._served.values():
                with contextlib.suppress(Exception):
                    served.schedule.abort(refusal, perf_counter())
                    self.jobs.watch(only=served.schedule)
                served.replica.close_soon(torn=True)
            self.scheduler.take_actions()
            later = self._begin(())
        # Calls that have ended are nowhere else by now. To wake one twice does no harm.
        later += [rest for rest in unfinished or () if rest.func != self.jobs.start]
        for rest in later:
            rest()


def _is_closed(served: Served) -> Closed:
    return Closed(f"the engine {served.replica.name!r} is closed")
