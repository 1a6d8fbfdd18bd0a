"""Tells the scheduler what has happened, and has its actions performed. Any thread may call it.

Every event goes through ``_step``, in two parts:

1. Under the one lock, the scheduler decides, and whatever only appends to a queue is done: events
   go to the log and work goes to workers. So both are in the order in which they were decided.
2. Outside the lock, small jobs are launched and callers are woken.

Nothing under the lock waits, calls CUDA or runs the user's code. No finalizer takes it.

Somebody must see each job end. If that should be soon, one of its own callers polls for it.
Otherwise, or if that caller leaves, the lane's worker sleeps until then. Whoever sees the end
reports it, and so starts the next batch.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, cast

from trt_async._outcome import Outcome
from trt_async.errors import Closed, Error, OutOfMemory, copy_of
from trt_async.events import Declined, DeviceFailed
from trt_async.execution.device import Device
from trt_async.execution.job import Job, as_error
from trt_async.execution.lane import Lane
from trt_async.execution.replica import Replica
from trt_async.owners.journal import scrub
from trt_async.runtime import reporting
from trt_async.runtime.waiters import Waiters, Wakeup
from trt_async.scheduling import actions
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.engine import EngineScheduler, Limits
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import QUEUED, SERVING
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout

POLL = 1.2e-3  # A job that is expected to end within this is polled: waking a thread costs 0.1 ms.
SPIN = 30e-6  # For this long a poller may keep the loop, since to yield takes a third of it.
SAMPLE_INTERVAL = 1.0  # Seconds between samples of device memory, while there are requests.

_LONGEST_SLEEP = 3600.0  # Some clocks overflow on a very long timeout.

#: What is left to do once the lock has been released.
Later = list[Callable[[], object]]


@dataclass(slots=True, eq=False)
class Served:
    """An engine, as the scheduler knows it and as it is on the GPU."""

    schedule: EngineScheduler
    replica: Replica
    lanes: dict[actions.Lane, Lane]
    jobs: dict[actions.Run, Job] = field(default_factory=dict)
    calls: set[Call] = field(default_factory=set)  # Those that have not ended.
    closed: Outcome = field(default_factory=Outcome)


class Dispatcher:
    def __init__(self, device: Device, waiters: Waiters) -> None:
        self.scheduler = Scheduler()
        self.lock = threading.Lock()
        self._device = device
        self._waiters = waiters
        self._emit = device.journal.emit
        self._served: dict[int, Served] = {}
        self._next_sample = 0.0
        self._handlers: dict[type, Callable[[Any, Later, list[Wakeup]], None]] = {
            actions.Run: self._on_run,
            actions.Resolve: self._on_resolve,
            actions.Stage: self._on_stage,
            actions.Task: self._on_task,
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

    def serve(self, replica: Replica, limits: Limits) -> Served:
        with self.lock:
            schedule = self.scheduler.add_engine(replica.id, limits)
            lanes = dict(zip(schedule.lanes.open, replica.lanes, strict=True))
            served = self._served[replica.id] = Served(schedule, replica, lanes)
        replica.closed.add_callback(partial(self.step, self._closed, served))
        return served

    def _step(self, event: Callable[..., list[actions.Action]], *arguments: object) -> None:
        """``event`` is called with the arguments, and then the time."""
        later: Later = []
        wakeups: list[Wakeup] = []
        try:
            with self.lock:
                for action in event(*arguments, perf_counter()):
                    self._handlers[type(action)](action, later, wakeups)
            for step in later:
                step()
            if wakeups:
                self._waiters.wake(wakeups)
        except BaseException as error:
            self._give_up(error, wakeups)
            raise

    def _give_up(self, cause: BaseException, wakeups: list[Wakeup]) -> None:
        """An exception has left the bookkeeping torn, as a signal's handler can. No more work is
        started, and every engine is torn down, which ends every call."""
        refusal = Closed(f"the harness was interrupted by {type(cause).__name__}, and has closed")
        with self.lock:
            for served in self._served.values():
                with contextlib.suppress(Exception):
                    served.schedule.abort(refusal, perf_counter())
                self._on_tear_down(actions.TearDown(served.replica.id), [], wakeups)
            self.scheduler.take_actions()
        self._waiters.wake(wakeups)

    # A call, on its caller's task or thread

    async def _run(self, served: Served, call: Call) -> None:
        """Return when the call has its outputs, or raise."""
        try:
            self.step(self._submit, served, call)
            while not call.ended:
                if (polled := call.polls) is not None:
                    await self._poll(served, call, *polled)
                    continue
                seconds = None
                if call.deadline < inf and call.state is QUEUED:
                    seconds = min(call.deadline - perf_counter(), _LONGEST_SLEEP)
                    if seconds <= 0:
                        self.step(self.scheduler.expire, served.schedule, call)
                        continue
                # The wakeup is in place before the last look, and whoever changes the call looks
                # for a wakeup afterwards. So either the change is seen, or the wakeup is set.
                call.wakeup = wakeup = self._waiters.new_wakeup()
                if not call.ended and call.polls is None:
                    await wakeup.wait(seconds)
                call.wakeup = None
        except GeneratorExit:  # The collector may do this, on a thread that holds the lock.
            served.replica.worker.submit(partial(self.step, self._cancel, served, call))
            raise
        except BaseException:
            self.step(self._cancel, served, call)
            raise
        if call.error is not None:
            try:
                raise call.error
            finally:  # Its traceback leads back to the call, and to the caller's inputs.
                call.error = None

    def _submit(self, served: Served, call: Call, now: float) -> list[actions.Action]:
        served.calls.add(call)
        # A call with no time to wait has not been late for the microseconds that it took to check.
        return self.scheduler.submit(served.schedule, call, min(now, call.deadline))

    def _cancel(self, served: Served, call: Call, now: float) -> list[actions.Action]:
        call.error = None
        return [] if call.ended else self.scheduler.cancel(served.schedule, call, now)

    async def _poll(
        self, served: Served, call: Call, batch: actions.Run, job: Job, lane: Lane
    ) -> None:
        give_up = batch.started + 2 * POLL
        while job.poller is call:
            await self._waiters.checkpoint()
            now = perf_counter()
            if lane.advance(job, now + SPIN if len(served.jobs) == 1 else 0):
                self.step(self.scheduler.finished, batch, None, job.seconds)
                return
            if job.error is not None or now > give_up:
                self.step(self._leave, served, batch, job)

    def _leave(
        self, served: Served, batch: actions.Run, job: Job, now: float
    ) -> list[actions.Action]:
        self._leave_to_worker(served, batch, job)
        return []

    def _leave_to_worker(self, served: Served, batch: actions.Run, job: Job) -> None:
        if job.poller is not None:
            job.poller.polls, job.poller = None, None
            lane = served.lanes[batch.lane]
            lane.worker.submit(partial(self._work, lane, batch, job))

    # The actions, under the lock

    def _on_run(self, batch: actions.Run, later: Later, wakeups: list[Wakeup]) -> None:
        served, layout, parts = self._served[batch.engine], cast(Layout, batch.bucket), batch.parts
        lane = served.lanes[batch.lane]
        replay = lane.replays.get(layout)
        stream = lane.urgent_stream if batch.express and replay else lane.stream
        job = served.jobs[batch] = Job(batch.number, layout, cast(Any, parts), replay, stream)
        call = job.parts[0][0]
        if (
            self._is_quick(job)
            and served.schedule.state is SERVING
            and not (call.polls or call.ended)
        ):
            job.poller, call.polls = call, (batch, job, lane)
            later.append(partial(lane.advance, job, None))
            if layout.seconds > POLL:
                later.append(partial(self.step, self._leave, served, batch, job))
            elif call.wakeup is not None:
                wakeups.append(call.wakeup)
        else:
            lane.worker.submit(partial(self._work, lane, batch, job))

    def _is_quick(self, job: Job) -> bool:
        """The one cost test: whether a job can be launched with no wait and little copying."""
        layout, device = job.layout, self._device
        if job.replay is None or not job.replay.small or device.driver_busy:
            return False
        if layout.device_outputs and device.allocator.handler is not None:
            return False  # It is promised a worker's thread.
        if layout.device_inputs or layout.device_outputs:
            for call, _, _ in job.parts:
                if call.writers or (call.producers and call.producers.whole_device):
                    return False
        return True

    def _on_resolve(self, resolve: actions.Resolve, later: Later, wakeups: list[Wakeup]) -> None:
        batch, error = resolve.batch, resolve.error
        served = self._served[batch.engine]
        job = served.jobs.pop(batch)
        if job.poller is not None:
            job.poller.polls, job.poller = None, None
        self._emit(reporting.inferred(resolve, served.lanes[batch.lane].id, job))
        for call in resolve.requests:
            own = copy_of(error) if error and len(batch.parts) > 1 else error
            self._end(served, cast(Call, call), own, wakeups)
        if resolve.now > self._next_sample:
            self._next_sample = resolve.now + SAMPLE_INTERVAL
            served.replica.worker.submit(self._device.sample)

    def _on_drop(self, drop: actions.Drop, later: Later, wakeups: list[Wakeup]) -> None:
        call = cast(Call, drop.request)
        self._emit(reporting.dropped(drop.engine, call, drop.reason, drop.now))
        self._end(self._served.get(drop.engine), call, drop.error, wakeups)

    def _end(
        self, served: Served | None, call: Call, error: Error | None, wakeups: list[Wakeup]
    ) -> None:
        if served is not None:
            served.calls.discard(call)
            if call.polls is not None:
                self._leave_to_worker(served, *call.polls[:2])
        call.error, call.ended = error, True
        if call.wakeup is not None:
            wakeups.append(call.wakeup)

    def _on_stage(self, stage: actions.Stage, later: Later, wakeups: list[Wakeup]) -> None:
        lane = self._served[stage.batch.engine].lanes[stage.batch.lane]
        later.append(partial(_stage, lane, stage.batch))  # The lane's own worker has asked.

    def _on_task(self, task: actions.Task, later: Later, wakeups: list[Wakeup]) -> None:
        served = self._served[task.engine]
        own = task.kind in (TaskKind.OPEN, TaskKind.CLOSE)
        worker = served.replica.worker if own else served.lanes[task.lane].worker
        worker.submit(partial(self._perform, served, task))

    def _on_notify(self, notify: actions.Notify, later: Later, wakeups: list[Wakeup]) -> None:
        later.append(partial(notify.waiter.set, notify.error))

    def _on_decline(self, decline: actions.Decline, later: Later, wakeups: list[Wakeup]) -> None:
        self._emit(Declined(decline.engine, decline.what, scrub(decline.reason)))

    def _on_revisit(self, revisit: actions.Revisit, later: Later, wakeups: list[Wakeup]) -> None:
        again = partial(self.step, self.scheduler.revisit, self._served[revisit.engine].schedule)
        later.append(partial(self._waiters.soon, again))

    def _on_tear_down(self, action: actions.TearDown, later: Later, wakeups: list[Wakeup]) -> None:
        self._stop_polling(served := self._served[action.engine])
        served.replica.close_soon()

    def _on_fault(self, fault: actions.Fault, later: Later, wakeups: list[Wakeup]) -> None:
        self._emit(DeviceFailed(str(fault.error)))

    # Closing

    def close(self, served: Served, *, drain: bool) -> None:
        self.step(self._close, served, drain)

    def _close(self, served: Served, drain: bool, now: float) -> list[actions.Action]:
        self._stop_polling(served)
        refusal = Closed(f"the engine {served.replica.name!r} is closed")
        return self.scheduler.close(served.schedule, refusal, drain, now)

    def _stop_polling(self, served: Served) -> None:
        """A close must not depend on a caller, whose loop may be gone."""
        for batch, job in served.jobs.items():
            self._leave_to_worker(served, batch, job)

    def _closed(self, served: Served, now: float) -> list[actions.Action]:
        """Every lane has stopped, so a call that is left would otherwise wait for ever."""
        schedule, refusal = served.schedule, Closed(f"the engine {served.replica.name!r} is closed")
        left: list[actions.Action] = [
            actions.Drop(schedule.id, call, "failed", copy_of(schedule.refusal or refusal), now)
            for call in served.calls
        ]
        served.calls.clear()
        served.jobs.clear()
        del self._served[schedule.id]
        error = served.replica.closed.error or schedule.lanes.unclaimed
        return [*left, *self.scheduler.closed(schedule, now), actions.Notify(served.closed, error)]

    # On workers

    def _work(self, lane: Lane, batch: actions.Run, job: Job) -> None:
        if lane.take_over(job):
            meanwhile = partial(self.step, self.scheduler.launched, batch)
            report = partial(self.step, self.scheduler.finished, batch)
            try:
                lane.run(job, meanwhile)
            except BaseException as exception:
                self._measure(lane, batch.lane, exception)
                report(as_error(exception), 0.0)
            else:
                if job.replay is None:
                    self._measure(lane, batch.lane, None)
                report(None, job.seconds)

    def _perform(self, served: Served, task: actions.Task) -> None:
        report, seconds = partial(self.step, self.scheduler.lane_changed, task), 0.0
        try:
            if task.kind is TaskKind.OPEN:
                served.lanes[task.lane] = served.replica.open_lane()
            elif task.kind is TaskKind.CLOSE:
                served.replica.close_lane(served.lanes.pop(task.lane))
            else:
                lane = served.lanes[task.lane]
                try:
                    seconds = _maintain(lane, task)
                finally:
                    self._measure(lane, task.lane, None)
        except BaseException as exception:
            report(as_error(exception), 0.0)
        else:
            report(None, seconds)

    def _measure(self, lane: Lane, record: actions.Lane, error: BaseException | None) -> None:
        record.largest_buffer = lane.largest_buffer
        if isinstance(error, OutOfMemory) and self._device.outputs.flush():
            self.step(self.scheduler.freed)


def _maintain(lane: Lane, task: actions.Task) -> float:
    layout, example = cast(Layout, task.bucket), cast(Call, task.example)
    if task.kind is TaskKind.CAPTURE:
        return lane.capture(layout, example)
    if task.kind is TaskKind.WARM:
        lane.try_out(layout, example, "infer")
    else:
        lane.evict()
    return 0.0


def _stage(lane: Lane, batch: actions.Run) -> None:
    # If this fails, the batch is staged again when its turn comes, and the error is its own.
    with contextlib.suppress(Exception):
        lane.transfers.stage_ahead(batch.number, cast(Layout, batch.bucket), cast(Any, batch.parts))
