"""Launches each batch, and sees it to its end. There are two ways.

1. A batch that has a graph, and needs nothing slow, is launched by the thread that decided on it.
2. Otherwise the lane's worker first does what can block: a long copy, pinning, or a plain enqueue.

A batch that generates goes on to the lane's worker in either case, which queues its later steps.

Large pageable rows are copied in the background. The event loop then looks again on each of its
turns, and launches it once they are there. Any other thread leaves that wait to the lane's worker.

Once a graph is launched, any thread that sees it end may claim it. Somebody always looks: the only
caller, or the event loop if the end is near, or else the lane's worker, which sleeps until then. A
job's state says which thread may touch it, and changes only under the dispatcher's lock.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from trt_async.errors import OutOfMemory
from trt_async.execution.device import Device
from trt_async.execution.instance import Instance
from trt_async.execution.job import Job, as_error
from trt_async.execution.timer import charge_failure
from trt_async.runtime.waiters import Waiters
from trt_async.scheduling.actions import Run
from trt_async.scheduling.engine import EngineScheduler
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import LAUNCHED, SERVING

POLL = 2.5e-3  # A job that is expected to end within this is polled: waking a thread costs 0.1 ms.
BRIEF = 1e-4  # One that is quicker than that wake is polled even if workers need the GIL.
PATIENCE = 10e-3  # One that has taken this long is left to its worker after all.
SPIN = 30e-6  # For this long a poller may keep the loop, since to yield takes a third of it.


@dataclass(slots=True, eq=False)
class Flight:
    """A batch, as the scheduler has it and as its instance does."""

    batch: Run
    job: Job
    instance: Instance
    schedule: EngineScheduler
    watched: bool = False  # The lane's worker has been asked to wait for its end.


class Jobs:
    def __init__(
        self,
        device: Device,
        waiters: Waiters,
        scheduler: Scheduler,
        lock: threading.Lock,
        step: Callable[..., None],
        give_up: Callable[[BaseException], None],
    ) -> None:
        self.launched: dict[Flight, None] = {}  # Those that anybody may claim.
        self.copying: dict[Flight, None] = {}  # Those that the loop is to launch.
        self._device = device
        self._waiters = waiters
        self._scheduler = scheduler
        self._lock = lock
        self._step = step
        self._give_up = give_up
        self._preparing: list[None] = []  # A count of the jobs that workers have yet to launch.

    def start(self, flight: Flight, *, polled: bool = False) -> None:
        """With ``polled``, the caller promises to poll it, and to call ``watch`` if it stops."""
        job, launched = flight.job, False
        try:
            launched = job.replayed and flight.instance.launch(job, on_worker=False)
        except BaseException as exception:
            job.error = as_error(exception)
            if not isinstance(exception, Exception):  # Ctrl-C is the caller's own as well.
                raise
        finally:
            with self._lock:
                if launched and job.steps == 1:
                    self._scheduler.launched(flight.batch)
                    self.launched[flight] = None
                    if not polled or flight.schedule.state is not SERVING:
                        self._watch(flight)
                elif job.copying and self._may_await_copies(flight):
                    self._scheduler.await_copies(flight.batch)
                    self.copying[flight] = None
                else:
                    self._hand_over(flight)

    def launch_copied(self) -> None:
        """The loop's callers do this too. Batches that end together wake so many of them that the
        GPU would be idle for most of that turn, and the next batches would end together again."""
        for flight in list(self.copying):
            if flight.job.is_copying():
                continue
            with self._lock:
                if flight not in self.copying:  # A close has given it to the worker.
                    continue
                del self.copying[flight]
                self._scheduler.copied(flight.batch)
            self.start(flight)

    def poll(self, spin: float = 0.0) -> None:
        """Finish the jobs that are over."""
        for flight in list(self.launched):
            if flight.instance.is_over(flight.job, spin and perf_counter() + spin):
                self._finish(flight)

    def is_worth_polling(self, flight: Flight) -> bool:
        """A thread that polls seldom lets go of the GIL, and so holds the workers up."""
        device, job, in_the_way = self._device, flight.job, self._preparing
        return (
            job.layout.seconds <= (BRIEF if in_the_way else POLL)
            and flight.schedule.state is SERVING  # A close must not depend on a loop that may go.
            and perf_counter() < job.launched + (POLL if in_the_way else PATIENCE)
            and not device.driver_busy
        )

    def watch(self, only: EngineScheduler | None = None) -> None:
        """Under the lock, see that the loop or a worker is looking out for every job."""
        for flight in self.launched:
            if only in (None, flight.schedule):
                self._watch(flight)
        for flight in [each for each in self.copying if not self._is_patient(each)]:
            del self.copying[flight]
            self._hand_over(flight)

    def forget(self, schedule: EngineScheduler) -> None:
        """Under the lock, for an engine that was torn down with jobs still in flight."""
        for flight in [flight for flight in self.launched if flight.schedule is schedule]:
            self._scheduler.claim_job(flight.batch)
            del self.launched[flight]

    def _hand_over(self, flight: Flight) -> None:
        self._scheduler.hand_over(flight.batch)
        self._preparing.append(None)
        flight.instance.submit(partial(self._run, flight))

    def _is_patient(self, flight: Flight) -> bool:
        return flight.schedule.state is SERVING and perf_counter() < flight.job.started + PATIENCE

    def _may_await_copies(self, flight: Flight) -> bool:
        return (
            flight.job.error is None
            and not self._device.driver_busy
            and self._is_patient(flight)
            and self._waiters.keep_calling(self._poll_on_loop)
        )

    def _watch(self, flight: Flight) -> None:
        if flight.watched:
            return
        if not (self.is_worth_polling(flight) and self._waiters.keep_calling(self._poll_on_loop)):
            flight.watched = True
            flight.instance.submit(partial(self._wait, flight))

    def _poll_on_loop(self) -> bool:
        """Return whether there is more to poll."""
        try:
            self.launch_copied()
            self.poll(SPIN if len(self.launched) == 1 and not self.copying else 0)
            with self._lock:
                self.watch()
                return bool(self.copying) or not all(flight.watched for flight in self.launched)
        except BaseException as error:  # A job may have been between two of its keepers.
            self._give_up(error)
            raise

    def _finish(self, flight: Flight) -> None:
        with self._lock:
            if not self._scheduler.claim_job(flight.batch):
                return
            del self.launched[flight]
        try:
            flight.instance.collect(flight.job)
        except BaseException as exception:
            self._failed(flight, exception)
            if not isinstance(exception, Exception):
                raise
        else:
            self._succeeded(flight)

    def _succeeded(self, flight: Flight) -> None:
        flight.batch.waited = flight.job.waited
        self._step(self._scheduler.finished, flight.batch, None, flight.job.seconds)

    def _failed(self, flight: Flight, exception: BaseException) -> None:
        batch = flight.batch
        batch.instance.largest_buffer = flight.instance.largest_buffer
        batch.final = flight.job.final
        charge_failure(flight.job)
        self._step(self._scheduler.finished, batch, as_error(exception), 0.0)

    # On the lane's worker

    def _wait(self, flight: Flight) -> None:
        if flight.batch.state is LAUNCHED:
            flight.job.stream.raw.wait()
            self._finish(flight)

    def _generate(self, flight: Flight) -> None:
        def may_go_on() -> bool:
            with self._lock:
                return self._scheduler.may_go_on(flight.batch, perf_counter())

        bursts = flight.instance.bursts(flight.job)
        bursts.queue(may_go_on)
        while not bursts.is_over:
            bursts.wait()
            self._preparing.append(None)
            try:
                wakeups = bursts.collect()
                bursts.queue(may_go_on)  # Before the readers want the GIL.
            finally:
                self._preparing.pop()
            if wakeups:
                self._waiters.wake(wakeups)
        flight.batch.steps, flight.job.slow_to_collect = flight.job.steps, True

    def _run(self, flight: Flight) -> None:
        batch, job, instance = flight.batch, flight.job, flight.instance
        try:
            try:
                if job.error is not None:
                    raise job.error
                if not job.replayed:
                    instance.enqueue(job)
                    batch.instance.largest_buffer = instance.largest_buffer
                elif not job.launched:
                    instance.launch(job, on_worker=True)
            finally:
                job.error = None
                self._preparing.pop()
            if job.steps > 1:
                self._generate(flight)
            if job.replayed and job.slow_to_collect:
                job.stream.raw.wait()
                instance.collect(job)
        except BaseException as exception:
            instance.abandon(job)
            if isinstance(exception, OutOfMemory) and self._device.outputs.flush():
                self._step(self._scheduler.freed)
            self._failed(flight, exception)
            return
        if not job.replayed or job.slow_to_collect:
            self._succeeded(flight)
            return
        with self._lock:
            self._scheduler.launched(batch)
            self.launched[flight], flight.watched = None, True
        self._wait(flight)
