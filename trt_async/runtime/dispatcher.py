"""Tells the scheduler what has happened, and has its actions performed. Any thread may call it.

Every event is dealt with in two parts:

1. Under the one lock, the scheduler decides, and whatever only appends to a queue is done: events
   go to the log and work goes to workers. So both are in the order in which they were decided.
2. Outside the lock, small jobs are launched and callers are woken.

Nothing under the lock waits, calls CUDA or runs the user's code. The collector and signal handlers
can still run there, so whatever they call hands its work to the janitor instead of taking the lock.

Somebody must see each job end. If that should be soon, one of its own callers polls for it.
Otherwise, or if that caller leaves, the lane's worker sleeps until then. Whoever sees the end
reports it, and so starts the next batch.

A small request takes the GPU less time than those two events take Python. So where it meets an idle
engine, it is launched before the scheduler is told. Any other event first catches up on it, and if
none comes before it is over, the scheduler only has to count it.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

from trt_async._worker import janitor
from trt_async.errors import Closed, Error, copy_of
from trt_async.events import Declined, DeviceFailed, GraphEvicted
from trt_async.execution.device import Device
from trt_async.execution.job import Job
from trt_async.execution.lane import Lane
from trt_async.execution.replica import Replica
from trt_async.owners.journal import scrub
from trt_async.recording.recording import Recording
from trt_async.runtime import reporting
from trt_async.runtime.ranges import Ranges
from trt_async.runtime.served import Served
from trt_async.runtime.waiters import Afterwards, Waiters, Wakeup
from trt_async.runtime.working import BESIDE_LANES, Work
from trt_async.scheduling import actions
from trt_async.scheduling.actions import Action
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import SERVING, STARTED
from trt_async.scheduling.work import Limits
from trt_async.tensors.call import Call

POLL = 1.5e-3  # A job that is expected to end within this is polled: waking a thread costs 0.1 ms.
PATIENCE = 5e-3  # One that has taken this long is left to its worker after all.
SPIN = 30e-6  # For this long a poller may keep the loop, since to yield takes a third of it.
SAMPLE_INTERVAL = 1.0  # Seconds between samples of device memory, while there are requests.

_LONGEST_SLEEP = 3600.0  # Some clocks overflow on a very long timeout.

#: What is left to do once the lock has been released.
Later = list[Callable[[], object]]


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
        self._wakeups: list[Wakeup | Afterwards] = []  # What the actions in hand have called for.
        self._unreported: tuple[Served, Job, Lane] | None = None
        self._next_sample = 0.0
        self._handlers: dict[type, Callable[[Any, Later], None]] = {
            actions.Run: self._on_run,
            actions.Resolve: self._on_resolve,
            actions.Stage: self._on_stage,
            actions.Task: self._on_task,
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
        self._work = Work(device, self.scheduler, self.step, ranges)

    def serve(self, replica: Replica, limits: Limits) -> Served:
        with self.lock:
            schedule = self.scheduler.add_engine(replica.id, limits)
            lanes = dict(zip(schedule.lanes.open, replica.lanes, strict=True))
            reporter = reporting.Reporter(self._device.journal, self._monitor, schedule)
            served = self._served[replica.id] = Served(schedule, replica, reporter, lanes)
        replica.closed.add_callback(partial(self.step, self._closed, served))
        return served

    def _step(self, event: Callable[..., Sequence[Action]], *arguments: object) -> None:
        """``event`` is called with the arguments, and then the time."""
        try:
            with self.lock:
                self.catch_up()
                later = self._begin(event(*arguments, perf_counter()))
            for rest in later:
                rest()
        except BaseException as error:
            self._give_up(error)
            raise

    def _begin(self, decided: Sequence[Action]) -> Later:
        later: Later = []
        for action in decided:
            self._handlers[type(action)](action, later)
        if self._wakeups:
            later.append(partial(self._waiters.wake, self._wakeups))
            self._wakeups = []
        return later

    def catch_up(self) -> None:
        """Under the lock, submit the request that has gone ahead, if there is one."""
        if self._unreported is not None:
            served, job, lane = self._unreported
            call = job.parts[0][0]
            # In this order, since its caller reads both without the lock, and must see one.
            call.polls = (job, lane)
            served.calls.add(call)
            self._unreported = None
            (job.batch,) = self.scheduler.submit(served.schedule, call, call.arrived)
            assert served.lanes[job.batch.lane] is lane
            served.jobs[job.batch] = job

    def _has_work(self) -> bool:
        """It takes no lock, so it reads in the order in which ``catch_up`` moves a call."""
        return self._unreported is not None or any(s.calls for s in [*self._served.values()])

    # A call, on its caller's task or thread

    async def _run(self, served: Served, call: Call) -> None:
        """Return when the call has its outputs, or raise."""
        ahead = self._arrive(served, call)
        try:
            self._watch_while(self._has_work)
            if ahead is not None:
                _, job, lane = ahead
                lane.launch(job)
                while self._unreported is ahead:
                    await self._waiters.checkpoint()
                    if self._poll(served, job, lane):
                        return
            while not call.ended:
                if (polled := call.polls) is not None:
                    await self._waiters.checkpoint()
                    self._poll(served, *polled)
                    continue
                # The wakeup is in place before the last look, and whoever changes the call looks
                # for a wakeup afterwards. So either the change is seen, or the wakeup is set.
                call.wakeup = wakeup = self._waiters.new_wakeup()
                seconds = None if call.deadline == inf else self._time_left(served, call)
                if not call.ended and call.polls is None:
                    await wakeup.wait(seconds)
                call.wakeup = None
        except GeneratorExit:  # The collector may do this, on a thread that holds the lock.
            janitor().submit(partial(self.step, self._cancel, served, call))
            raise
        except BaseException:
            self.step(self._cancel, served, call)
            raise
        finally:
            if call.waking is not None:
                call.waking.resumed(call)
        if call.error is not None:
            try:
                raise call.error
            finally:  # Its traceback leads back to the call, and to the caller's inputs.
                call.error = None

    def _arrive(self, served: Served, call: Call) -> tuple[Served, Job, Lane] | None:
        """Submit a call, or let it go ahead. This is ``_step``, spelt out for speed."""
        try:
            with self.lock:
                layout: Any = call.form.alone
                if self._unreported is not None:
                    self.catch_up()
                elif vacant := served.schedule.vacant_lane(layout):
                    lane = served.lanes[vacant]
                    job = Job(layout, [(call, 0, call.rows)], lane.replays[layout], lane.stream)
                    if layout.seconds <= POLL and self._is_quick(job):
                        job.poller = call
                        self._unreported = ahead = (served, job, lane)
                        return ahead
                if served.schedule.refusal is None:
                    served.calls.add(call)
                decided = self.scheduler.submit(served.schedule, call, perf_counter())
                if not decided:
                    return None
                later = self._begin(decided)
            for rest in later:
                rest()
        except BaseException as error:
            self._give_up(error)
            raise
        return None

    def _time_left(self, served: Served, call: Call) -> float | None:
        if call.state is STARTED:
            return None
        seconds = call.deadline - perf_counter()
        if seconds <= 0:
            self.step(self.scheduler.expire, served.schedule, call)
        return min(max(seconds, 0), _LONGEST_SLEEP)

    def _poll(self, served: Served, job: Job, lane: Lane) -> bool:
        """True means that a job that went ahead is over, and on record."""
        now = perf_counter()
        if lane.poll(job, now, now + SPIN if len(served.jobs) <= 1 else 0):
            with self.lock:
                if job.batch is None:
                    self._unreported, now = None, perf_counter()
                    served.schedule.ran_alone(job.parts[0][0], job.layout, job.seconds, now)
                    served.reporter.ran_alone(lane.id, job, now)
                    if now > self._next_sample:
                        self._sample(served, now)
                    return True
            self.step(self.scheduler.finished, job.batch, None, job.seconds)
        elif job.error is not None or 0 < job.launched < now - PATIENCE:
            self.step(self._leave, job, lane)
        return False

    def _cancel(self, served: Served, call: Call, now: float) -> Sequence[Action]:
        call.error = call.wakeup = None
        if call.polls is not None:  # It may have seen the end, and left before it could say so.
            call.polls[0].over = False
        return () if call.ended else self.scheduler.cancel(served.schedule, call, now)

    def _leave(self, job: Job, lane: Lane, now: float) -> Sequence[Action]:
        self._leave_to_worker(job, lane)
        return ()

    # The actions, under the lock

    def _on_run(self, batch: actions.Run, later: Later) -> None:
        layout: Any = batch.bucket
        parts: Any = batch.parts
        served = self._served[batch.engine]
        lane, call = served.lanes[batch.lane], parts[0][0]
        replay = lane.replays.get(layout)
        stream = lane.urgent_stream if batch.express and replay else lane.stream
        job = served.jobs[batch] = Job(layout, parts, replay, stream, batch)
        job.unmeasured = not layout.seconds
        if served.reporter.paused and not served.schedule.paused:
            served.reporter.unpaused(batch.started)
        if self.ranges:
            rows = sum(rows for _, _, rows in parts)
            job.end_range = self.ranges.begin(f"batch {served.replica.name}", rows)
        free = served.schedule.state is SERVING and not (call.polls or call.ended or batch.ahead)
        if free and self._is_quick(job):
            job.poller, call.polls = call, (job, lane)
            # A worker would have to win the GIL back after each call, so it leaves that to the
            # poller, which launches its job if nobody has.
            here = self._waiters.is_current()
            if here:
                later.append(partial(lane.launch, job))
            if layout.seconds <= POLL:
                if call.wakeup is not None:
                    self._wakeups.append(call.wakeup)
            elif here:
                later.append(partial(self.step, self._leave, job, lane))
            else:
                self._leave_to_worker(job, lane)
        else:
            staged = job.staged = lane.transfers.stager.advance() if batch.ahead else None
            lane.worker.submit(partial(self._work.run, lane, job))
            if replay and staged and staged.host and lane.worker.is_current():
                # Before the last batch's callers are woken, for they will want the GIL.
                later.append(partial(lane.launch_staged, job))

    def _is_quick(self, job: Job) -> bool:
        """The one cost test: a caller takes a job with little to copy and nothing to wait for."""
        if job.replay is None or not job.replay.small or self._device.driver_busy:
            return False
        if job.layout.on_device:
            if job.layout.device_outputs and self._device.allocator.handler is not None:
                return False  # The handler is promised a worker's thread.
            for call, _, _ in job.parts:
                if call.writers or (call.producers and call.producers.whole_device):
                    return False
                if call.step == 1:  # Its slot has to be allocated.
                    return False
        return True

    def _leave_to_worker(self, job: Job, lane: Lane) -> None:
        if job.poller is not None:
            job.poller.polls, job.poller = None, None
            lane.worker.submit(partial(self._work.run, lane, job))

    def _on_resolve(self, resolve: actions.Resolve, later: Later) -> None:
        batch, error = resolve.batch, resolve.error
        served = self._served[batch.engine]
        job = served.jobs.pop(batch)
        served.reporter.resolved(resolve, served.lanes[batch.lane].id, job, served.jobs.values())
        if job.poller is not None:
            job.poller.polls, job.poller = None, None
        if job.end_range:
            job.end_range()
        calls: list[Any] = resolve.requests
        if error is None:
            served.calls.difference_update(calls)
            for call in calls:
                call.ended = True
                if (wakeup := call.wakeup) is not None:
                    self._wakeups.append(wakeup)
        else:
            for call in calls:
                self._end(served, call, copy_of(error) if batch.parts[1:] else error)
        if resolve.now > self._next_sample:
            self._sample(served, resolve.now)

    def _sample(self, served: Served, now: float) -> None:
        self._next_sample = now + SAMPLE_INTERVAL
        served.replica.worker.submit(self._device.sample)

    def _on_drop(self, drop: actions.Drop, later: Later) -> None:
        call: Any = drop.request
        if served := self._served.get(drop.engine):
            served.reporter.dropped(drop, served.jobs.values())
        else:
            call.record = reporting.dropped(drop)
            self._emit(call.record)
        self._end(served, call, drop.error)

    def _end(self, served: Served | None, call: Call, error: Error | None) -> None:
        if served is not None:
            served.calls.discard(call)
        if call.polls is not None:
            self._leave_to_worker(*call.polls)
        call.error, call.ended = error, True
        if (wakeup := call.wakeup) is not None:
            self._wakeups.append(wakeup)

    def _on_stage(self, stage: actions.Stage, later: Later) -> None:
        batch: Any = stage.batch
        lane = self._served[batch.engine].lanes[batch.lane]
        lane.transfers.stage_ahead(batch.bucket, batch.parts)

    def _on_task(self, task: actions.Task, later: Later) -> None:
        served = self._served[task.engine]
        own = task.kind in BESIDE_LANES
        worker = served.replica.worker if own else served.lanes[task.lane].worker
        served.reporter.task_began(task)
        worker.submit(partial(self._work.perform, served, task))

    def _on_discard(self, discard: actions.Discard, later: Later) -> None:
        self._served[discard.engine].replica.discard_soon(discard.draft)

    def _on_evicted(self, evicted: actions.Evicted, later: Later) -> None:
        layout: Any = evicted.bucket
        self._emit(GraphEvicted(evicted.engine, layout.shapes))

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
        self._stop_polling(served := self._served[action.engine])
        served.replica.close_soon()

    def _on_fault(self, fault: actions.Fault, later: Later) -> None:
        self._emit(DeviceFailed(str(fault.error)))

    # Closing

    def close(self, served: Served, *, drain: bool) -> None:
        self.step(self._close, served, drain)

    def close_soon(self, served: Served, *, drain: bool) -> None:
        """For a thread that may hold the lock."""
        janitor().submit(partial(self.close, served, drain=drain))

    def _close(self, served: Served, drain: bool, now: float) -> Sequence[Action]:
        self._stop_polling(served)
        return self.scheduler.close(served.schedule, _is_closed(served), drain, now)

    def _stop_polling(self, served: Served) -> None:
        """A close must not depend on a caller, whose loop may be gone."""
        for batch, job in served.jobs.items():
            self._leave_to_worker(job, served.lanes[batch.lane])

    def _closed(self, served: Served, now: float) -> Sequence[Action]:
        """Every lane has stopped, so a call that is left would otherwise wait for ever."""
        schedule = served.schedule
        refusal = schedule.refusal or _is_closed(served)
        left = [actions.Drop(schedule.id, c, "failed", copy_of(refusal), now) for c in served.calls]
        served.calls.clear()
        served.jobs.clear()
        del self._served[schedule.id]
        error = served.replica.closed.error or schedule.lanes.unclaimed
        return [*left, *self.scheduler.closed(schedule, now), actions.Notify(served.closed, error)]

    def _give_up(self, cause: BaseException) -> None:
        """An exception has left the bookkeeping torn, as one from a signal's handler can. No more
        work is started, and every engine is torn down, which ends every call."""
        refusal = Closed(f"the engine was interrupted by {type(cause).__name__}, and has closed")
        with self.lock:
            with contextlib.suppress(Exception):
                self.catch_up()
            for served in self._served.values():
                with contextlib.suppress(Exception):
                    served.schedule.abort(refusal, perf_counter())
                self._on_tear_down(actions.TearDown(served.replica.id), [])
            self.scheduler.take_actions()
            later = self._begin(())
        for rest in later:
            rest()


def _is_closed(served: Served) -> Closed:
    return Closed(f"the engine {served.replica.name!r} is closed")
