"""Gives requests to lanes, and answers to requests. All of it runs on the event loop.

A job is started at once, by whoever finds a lane free, and then somebody must see it end. If that
should be soon, one of its own requests polls for it. Otherwise, or if that task is cancelled, the
lane's worker sleeps until then. Either way the job keeps its lane for as long as the GPU needs it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Literal

from anyio.lowlevel import checkpoint

from trt_async.errors import (
    CallbackError,
    DeviceFault,
    Error,
    InvalidInput,
    OutOfMemory,
    Overloaded,
)
from trt_async.events import Dropped, Inferred, Status
from trt_async.execution.contexts import Replay
from trt_async.execution.device import SAMPLE_INTERVAL, Resources
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.execution.replica import Holding
from trt_async.owners.journal import scrub
from trt_async.recording.context_vars import bound_context
from trt_async.runtime.fleet import Fleet
from trt_async.runtime.loop import as_error, twin
from trt_async.runtime.native import wakeup_factory
from trt_async.runtime.requests import Admission, Request
from trt_async.runtime.waiting import Line, Waiting
from trt_async.tensors.layout import Layout

POLL = 1.2e-3  # A job that is expected to end within this is polled: waking a thread costs 0.1 ms.
SPIN = 30e-6  # For this long the poller may keep the loop, since to yield takes a third of it.

Reason = Literal["cancelled", "failed", "invalid", "closed"]

_STATUS = {OutOfMemory: Status.OUT_OF_MEMORY, InvalidInput: Status.INVALID_ARGUMENT}


@dataclass(slots=True)
class Job:
    lane: Lane
    layout: Layout
    requests: list[Request]
    replay: Replay | None
    started: float
    poller: Request | None = None


@dataclass(slots=True)
class Counts:
    requests: int = 0
    executions: int = 0
    replays: int = 0
    failed: int = 0
    cancelled: int = 0
    overloaded: int = 0


class Scheduler:
    def __init__(
        self, shared: Resources, holding: Holding, admission: Admission, options: Options
    ) -> None:
        self._shared = shared
        self._engine = holding.id
        self._emit = shared.journal.emit
        self._admission = admission
        self._sampler = holding.worker
        self._max_queue = options.max_queue
        self.fleet = Fleet(shared, holding, options, self._dispatch)
        self.waiting = Waiting(admission.most_rows)
        self.jobs: dict[Lane, Job] = {}
        self.counts = Counts()
        self.refusal: Error | None = None  # What any further request gets.
        self._on_drained: Callable[[], None] | None = None
        self._dispatch_due = False
        self._new_wakeup = wakeup_factory()
        # Whoever calls it also starts and ends the jobs of others.
        self.run = shared.loop.defer_ctrl_c(self._run)

    async def _run(self, request: Request) -> None:
        """Return when the request has its outputs, or raise."""
        fleet = self.fleet
        if fleet.idle and not self.waiting.size and (request.form.group is None or not self.jobs):
            self._start(request.form.layout, [request])
        else:
            self._enqueue(request)
        try:
            request.context = bound_context()  # While the GPU works.
            while not request.done:
                if request.job is not None and request.job.poller is request:
                    await self._poll(request.job, request)
                else:
                    request.wakeup = self._new_wakeup()
                    await request.wakeup.wait()
        except BaseException:
            self._abandon(request)
            raise
        if request.error is not None:
            request.tensors = []
            try:
                raise request.error
            finally:  # Its traceback leads back to the request, and to the caller's inputs.
                request.error = None

    def turned_away(self, request: int, error: Error) -> None:
        """Record the end of a request that was never accepted."""
        reason: Reason = "closed" if self.refusal else "invalid"
        if isinstance(error, CallbackError):
            reason = "failed"
        self._emit(Dropped(self._engine, request, reason, bound_context() or {}))

    def drain(self, refusal: Error, then: Callable[[], None]) -> None:
        """Refuse whoever comes, and call ``then`` once those accepted have their answers."""
        self.refusal = self.refusal or refusal
        self._on_drained = then
        self._dispatch()

    def refuse(self, error: Error) -> None:
        """Fail whoever waits, and whoever comes. Running jobs end on their workers."""
        self.refusal = self.refusal if isinstance(self.refusal, DeviceFault) else error
        self.fleet.stopped = True
        for request in self.waiting.everybody():
            self._drop(request, "failed")
            self._answer(request, twin(error))
        for job in self.jobs.values():
            self._leave_to_worker(job)
        self._dispatch()

    def abort(self, error: Error) -> None:
        """Cut a drain short. It trusts none of the bookkeeping, which Ctrl-C may have torn."""
        self.refuse(error)
        self._drained()

    def _drained(self) -> None:
        then, self._on_drained = self._on_drained, None
        self.fleet.stopped = True
        if then is not None:
            then()

    def _enqueue(self, request: Request) -> None:
        fleet, waiting = self.fleet, self.waiting
        excess = waiting.size - self._max_queue
        if excess >= 0 and excess >= self._free_places():
            self.counts.overloaded += 1
            self._emit(Dropped(self._engine, request.id, "overloaded", bound_context() or {}))
            raise Overloaded(f"{waiting.size} requests are waiting. Try again later.")
        line = waiting.add(request)
        if fleet.idle and waiting.only_full(line):
            self._start_next(line)
        if not self._dispatch_due and (fleet.idle or fleet.may_grow) and waiting.may_leave(line):
            # Not at once: the other tasks that were woken with this one should be in its batch.
            self._dispatch_due = True
            self._shared.loop.soon(self._dispatch)

    def _free_places(self) -> int:
        free = sum(lane not in self.jobs for lane in self.fleet.open)
        return free * (self._admission.max_batch or 1)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        fleet, waiting = self.fleet, self.waiting
        while waiting.size and (line := waiting.next_line()):
            if not fleet.idle:
                # A lone caller should not get a second lane because its first is capturing.
                if self.jobs or waiting.size > 1:
                    fleet.grow()
                break
            self._start_next(line)
        if self._on_drained and not waiting.size and not self.jobs:
            self._drained()

    def _start_next(self, line: Line) -> None:
        batch, rows = self.waiting.take(line)
        form = batch[0].form
        self._start(self._admission.joined(form, rows) if batch[1:] else form.layout, batch)

    def _start(self, layout: Layout, requests: list[Request]) -> None:
        lane = self.fleet.lease(layout)
        replay = lane.replays.get(layout.key)
        job = self.jobs[lane] = Job(lane, layout, requests, replay, perf_counter())
        if replay is None or replay.staged is None or self._shared.driver_busy:
            self._offload(job, partial(lane.run, layout, requests))
        else:
            try:
                lane.stage(replay, layout, requests)
                lane.launch(replay)
            except Exception as error:
                self._shared.loop.soon(partial(self._finish, job, as_error(error)))
            else:
                job.poller = requests[0]
                if replay.seconds > POLL:
                    self._leave_to_worker(job)
                elif requests[0].wakeup is not None:
                    requests[0].wakeup.set()
        for request in requests:
            request.job = job
        self.waiting.started(requests[0].form.group)

    async def _poll(self, job: Job, request: Request) -> None:
        lane, replay = job.lane, job.replay
        assert replay is not None
        give_up = job.started + 2 * POLL
        try:
            while True:
                await checkpoint()
                if job.poller is not request:
                    return
                until = perf_counter() + SPIN if len(self.jobs) == 1 else 0
                while not (finished := lane.finished()) and perf_counter() < until:
                    pass
                if finished:
                    break
                if perf_counter() > give_up:
                    replay.seconds = 2 * POLL
                    self._leave_to_worker(job)
                    return
            lane.collect(replay, job.layout, job.requests)
        except Exception as error:
            self._finish(job, as_error(error))
        else:
            self._finish(job, None)

    def _leave_to_worker(self, job: Job) -> None:
        if job.poller is not None:
            assert job.replay is not None
            job.poller = None
            self._offload(job, partial(job.lane.see_out, job.replay, job.layout, job.requests))

    def _offload(self, job: Job, work: Callable[[], None]) -> None:
        self._shared.loop.offload(job.lane.worker, work, partial(self._finish, job))

    def _abandon(self, request: Request) -> None:
        if request.done:
            return
        request.done = True
        self.counts.cancelled += 1
        job = request.job
        self._drop(request, "cancelled")
        if job is None:
            self._dispatch()
        elif job.poller is request:
            self._leave_to_worker(job)

    def _drop(self, request: Request, reason: Reason) -> None:
        if request.job is None:
            self.waiting.remove(request)
        waited = (request.job.started if request.job else perf_counter()) - request.arrived
        context = request.context or {}
        self._emit(Dropped(self._engine, request.id, reason, context, int(waited * 1e6)))

    def _finish(self, job: Job, error: Error | None) -> None:
        """The GPU is done with the job."""
        lane, requests, now = job.lane, job.requests, perf_counter()
        del self.jobs[lane]
        job.poller = None
        self.waiting.finished(requests[0].form.group)
        if error is None:
            self._record(job, now)
            for request in requests:
                self._answer(request, None)
            if job.replay is None:
                self.fleet.consider_capture(lane, job.layout)
            self.fleet.release(lane)
        else:
            self._fail(job, now, self._shared.note(error))
        if now > self._shared.next_sample:
            self._shared.next_sample = now + SAMPLE_INTERVAL
            self._sampler.submit(self._shared.sample)
        if self.waiting.size or self._on_drained:
            self._dispatch()

    def _fail(self, job: Job, now: float, error: Error) -> None:
        fleet = self.fleet
        if crowded := isinstance(error, OutOfMemory) and not error.vetoed and not fleet.stopped:
            crowded = fleet.make_room(job.lane, error, job.started, job.requests)
        else:
            fleet.release(job.lane)
        # Alone, each request of a batch shows whose fault it was.
        mixed = len(job.requests) > 1 and not isinstance(error, CallbackError)
        again = (crowded or mixed) and not fleet.stopped
        status = _STATUS.get(type(error), Status.RUNTIME_ERROR)
        self._record(job, now, status, scrub(str(error)), again=again)
        for request in reversed(job.requests):
            if again and not request.done:
                request.job, request.outputs = None, {}
                request.alone |= not crowded
                self.waiting.add(request, first=True)
            else:
                self._answer(request, error if len(job.requests) == 1 else twin(error))

    def _answer(self, request: Request, error: Error | None) -> None:
        request.job = None
        if not request.done:
            request.done, request.error = True, error
            self.counts.requests += 1
            self.counts.failed += error is not None
            if request.wakeup is not None:
                request.wakeup.set()

    def _record(
        self,
        job: Job,
        now: float,
        status: Status = Status.OK,
        diagnostic: str = "",
        *,
        again: bool = False,
    ) -> None:
        started = job.started
        requests = [] if again else [request for request in job.requests if not request.done]
        others: tuple[int, ...] = ()
        if len(requests) < len(job.requests):
            others = tuple(request.id for request in job.requests if again or request.done)
        ids, queued, bound = [], [], False
        for request in requests:
            ids.append(request.id)
            queued.append(int((started - request.arrived) * 1e6))
            bound = bound or request.context is not None
        self.counts.executions += 1
        self.counts.replays += job.replay is not None
        self._emit(
            Inferred(
                self._engine,
                job.lane.id,
                "enqueue" if job.replay is None else "replay",
                tuple(ids),
                tuple(queued),
                int((now - started) * 1e6),
                tuple(request.context or {} for request in requests) if bound else (),
                status,
                diagnostic,
                others,
            )
        )
