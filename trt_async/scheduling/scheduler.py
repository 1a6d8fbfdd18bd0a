"""The scheduler of one GPU: events in, actions out.

Each method is one event, given with the time, and returns the actions that follow from it. The
caller serialises the calls. This class routes an event to its engine, and deals with what engines
share: the GPU's lanes, its memory and its failure.

A lane that falls idle goes to the engine with the most urgent request. Among equals it goes to the
one that has waited longest for a turn, however long the others' queues are. A turn is one batch.
"""

from bisect import insort
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from trt_async.errors import DeviceFault, Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import (
    Action,
    Decline,
    Fault,
    InstanceEntry,
    Notify,
    Page,
    Run,
    Task,
    TaskKind,
)
from trt_async.scheduling.audits import Unpadded
from trt_async.scheduling.counts import Traffic
from trt_async.scheduling.engine import EngineScheduler
from trt_async.scheduling.lanes import LaneTable
from trt_async.scheduling.memory import MemoryPolicy
from trt_async.scheduling.paging import Need, Paging
from trt_async.scheduling.residence import PendingTask
from trt_async.scheduling.states import (
    CLAIM,
    ENGINE,
    FINISH,
    JOB,
    LAUNCH,
    LAUNCHED,
    SERVING,
    Move,
)
from trt_async.scheduling.work import Bucket, Limits, Request


class Scheduler:
    def __init__(self) -> None:
        self.engines: dict[int, EngineScheduler] = {}  # An engine stays until it is closed.
        self.fault: DeviceFault | None = None
        self._actions: list[Action] = []
        self._traffic = Traffic()
        self.lanes = LaneTable(self._actions)
        self.memory = MemoryPolicy(self._actions)
        self.paging = Paging(self.memory, self._actions)

    def add_engine(self, number: int, limits: Limits) -> EngineScheduler:
        """The engine starts with an instance on the first lane of its size class."""
        engine = EngineScheduler(
            number, limits, self.lanes, self.memory, self.paging, self._traffic, self._actions
        )
        self.engines[number] = engine
        self.memory.engines.append(engine.instances)
        engine.recovery.review()  # Another may have the turn.
        if limits.weights:
            self.paging.engines.append(engine.residence)
        if self.fault is not None:  # It has nothing to drop, so the time does not matter.
            engine.fail(self.fault, 0.0)
        return engine

    # Requests

    def submit(self, engine: EngineScheduler, request: Request, now: float) -> list[Action]:
        engine.submit(request, now)
        return self._decided(now) if self._actions or self.paging.claims or self.memory.turn else []

    def submit_all(
        self, engine: EngineScheduler, requests: Iterable[Request], now: float
    ) -> list[Action]:
        engine.submit_all(requests, now)
        return self._decided(now)

    def cancel(
        self, engine: EngineScheduler, requests: Iterable[Request], now: float
    ) -> list[Action]:
        engine.cancel(requests, now)
        return self._decided(now)

    def withdraw(
        self, engine: EngineScheduler, bundle: Request, start: int, stop: int, now: float
    ) -> list[Action]:
        """Cancel some of a bundle's requests, unless it has started."""
        engine.withdraw(bundle, start, stop, now)
        return self._decided(now)

    def expire(self, engine: EngineScheduler, request: Request, now: float) -> list[Action]:
        """The scheduler has no clock, so a request's waiter calls this at the deadline."""
        engine.expire(request, now)
        return self._decided(now)

    def revisit(self, engine: EngineScheduler, now: float) -> list[Action]:
        engine.revisit(now)
        return self._decided(now)

    # Batches

    def audited(self, batch: Run, unpadded: Unpadded | None, now: float) -> list[Action]:
        """Its audit is over. With ``unpadded`` that has failed, and the engine is to use those
        buckets from now on, for one request at a time."""
        self.engines[batch.engine].audited(batch, unpadded, now)
        self._dispatch(now)
        return self._decided(now)

    def await_copies(self, batch: Run) -> None:
        batch.state = JOB[batch.state, Move.AWAIT_COPIES]

    def copied(self, batch: Run) -> None:
        batch.state = JOB[batch.state, Move.RUN]

    def hand_over(self, batch: Run) -> None:
        batch.state = JOB[batch.state, Move.HAND_OVER]

    def launched(self, batch: Run) -> None:
        batch.state = JOB[batch.state, LAUNCH]

    def may_go_on(self, batch: Run, now: float) -> bool:
        """Whether a batch that generates may queue another burst, and so keep its lane."""
        engine = self.engines.get(batch.engine)
        return (
            engine is not None
            and engine.state is SERVING
            and not (batch.instance.lane.tasks or self.memory.claims or self.paging.is_busy)
            and not any(each.wants_lane_of(batch, now) for each in self.engines.values())
        )

    def claim_job(self, batch: Run) -> bool:
        """Of the threads that see a batch end, only the first gets True."""
        if first := batch.state is LAUNCHED:
            batch.state = JOB[batch.state, CLAIM]
        return first

    def finished(self, batch: Run, error: Error | None, seconds: float, now: float) -> list[Action]:
        """The GPU is done with a batch, having taken ``seconds`` if all went well."""
        batch.state = JOB[batch.state, FINISH]
        engine = self.engines.get(batch.engine)
        if engine is None:  # After an interrupt, it was torn down without waiting for this.
            return []
        if error is None:
            engine.finished(batch, None, seconds, now)
        else:
            engine.finished(batch, self._cause(error, now), seconds, now)
            self._review(now)
            self._page(now)  # The batch may get its room at once, and then keeps its turn.
        self._dispatch(now)
        return self._decided(now)

    def _dispatch(self, now: float) -> None:
        """Offer the idle lanes to the engines, the most deserving first."""
        waiting = [e for e in self.engines.values() if e.queue.size or e.state is not SERVING]
        if len(waiting) > 1:
            waiting.sort(key=EngineScheduler.rank)
            while len(waiting) > 1:
                if (engine := waiting.pop(0)).dispatch(now, once=True):
                    insort(waiting, engine, key=EngineScheduler.rank)
        if waiting:
            waiting[0].dispatch(now)

    # Instances

    def grow(self, engine: EngineScheduler, waiter: Any, now: float) -> list[Action]:
        """Open one more instance if that is allowed, and notify the waiter either way."""

        def begin(now: float) -> None:
            if engine.may_grow(now):
                engine.instances.grow()
            engine.instances.await_opening(waiter)

        return self._once_resident(engine, begin, waiter, now)

    def warm(
        self,
        engine: EngineScheduler,
        instance: InstanceEntry,
        bucket: Bucket,
        example: Request,
        waiter: Any,
        now: float,
    ) -> list[Action]:
        begin = partial(engine.instances.warm, instance, bucket, example, waiter)
        return self._once_resident(engine, begin, waiter, now)

    def measure(
        self,
        engine: EngineScheduler,
        bucket: Bucket,
        example: Request,
        shapes: dict[str, Any],
        waiter: Any,
        now: float,
    ) -> list[Action]:
        def begin(now: float) -> None:
            engine.instances.measure(bucket, example, shapes, waiter)

        return self._once_resident(engine, begin, waiter, now)

    def _once_resident(
        self, engine: EngineScheduler, begin: Callable[[float], None], waiter: Any, now: float
    ) -> list[Action]:
        if engine.residence.is_resident or engine.instances.stopped:
            begin(now)
        else:
            engine.residence.pending.append(PendingTask(begin, waiter))
            self.paging.want(engine.residence, now)
        return self._decided(now)

    def readied(
        self, engine: EngineScheduler, bucket: Bucket, example: Request, now: float
    ) -> list[Action]:
        """From now on, pad the batches of smaller buckets to this one, which has been warmed."""
        engine.instances.readied(bucket, example)
        return []

    def task_ended(
        self, task: Task, error: Error | None, seconds: float, now: float
    ) -> list[Action]:
        """A task is over. A capture also says how many seconds its graph takes."""
        engine = self.engines[task.engine]
        if task.bucket is not None:
            task.bucket.measured(seconds, alone=not self._traffic.running)
        if task.kind in (TaskKind.EVICT, TaskKind.CLOSE, TaskKind.OPEN, TaskKind.COMPILE):
            self.memory.freed_at = now
        engine.residence.is_saved = False
        if isinstance(error, OutOfMemory) and self.paging.claim_for_task(
            engine.residence, task, error, now
        ):
            engine.instances.task_postponed(task, now)
        else:
            engine.instances.task_ended(task, error and self._cause(error, now), now)
            self.paging.task_ended(engine.residence, task, error, now)
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    # Memory

    def freed(self, now: float) -> list[Action]:
        """Note that memory was freed elsewhere, so a recent failed allocation may be retried."""
        self.memory.freed_at = now
        return []

    def claim(self, waiter: Any, error: OutOfMemory, tried: float, now: float) -> list[Action]:
        """Ask for memory for a load or a warm-up that lacked it. Follow this with ``release``."""
        if self.fault is not None:
            return [Notify(waiter, copy_of(self.fault))]
        self.paging.evict_buffers(error, now)
        self.memory.claim(waiter, error, tried, now)
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    def release(self, waiter: Any, now: float) -> list[Action]:
        self.memory.release(waiter)
        self.paging.release(Need.LOAD, waiter)
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    def load_began(self, number: int, now: float) -> list[Action]:
        self.memory.loads.add(number)
        self.memory.loads_begun += 1
        return []

    def load_ended(self, number: int, now: float) -> list[Action]:
        """The engine has been added, or what it took has been freed. This may be said twice."""
        if number in self.memory.loads:
            self.memory.loads.remove(number)
            self.paging.load_ended()
            if self.memory.loads or number in self.engines:  # It may have been in another's way.
                self.memory.freed_at = now
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    def page_for_load(
        self, load: object, waiter: Any, error: OutOfMemory, now: float
    ) -> list[Action]:
        """Ask for the room of others' weights, as often as it helps. Then ``release`` the load."""
        if self.fault is not None:
            return [Notify(waiter, copy_of(self.fault))]
        self.paging.claim_for_load(load, waiter, error, now)
        return self._decided(now)

    def mapped(self, page: Page, now: float) -> list[Action]:
        """Weights that are being paged in have their memory. ``paged`` follows the copy."""
        self.paging.mapped(self.engines[page.engine].residence, now)
        return self._decided(now)

    def paged(self, page: Page, error: Error | None, now: float) -> list[Action]:
        engine, error = self.engines[page.engine], error and self._cause(error, now)
        if page.out:
            self.paging.paged_out(engine.residence, error, now)
            if error and self.fault is None:
                self._actions.append(Decline(engine.id, "paging", str(error)))
        elif not self.paging.paged_in(engine.residence, error, page.started, now):
            assert error is not None
            engine.fail_waiting(error, now)
        engine.counts.page_ins += not (page.out or error)
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    # The end

    def close(
        self, engine: EngineScheduler, refusal: Error, drain: bool, now: float
    ) -> list[Action]:
        """With ``drain``, the accepted requests are answered first. Without, they fail."""
        (engine.drain if drain else engine.abort)(refusal, now)
        return self._decided(now)

    def closed(self, engine: EngineScheduler, now: float) -> list[Action]:
        engine.state = ENGINE[engine.state, Move.FINISH]
        while engine.running:
            del self._traffic.running[engine.running.popitem()[0]]
        engine.instances.leave()
        del self.engines[engine.id]
        self.memory.engines.remove(engine.instances)
        self.paging.remove(engine.residence)
        self.memory.freed_at = now
        self._review(now)
        self._dispatch(now)
        return self._decided(now)

    def failed(self, error: Error, now: float) -> list[Action]:
        """Report an error from work outside the scheduler, in case it is a fault of the GPU."""
        self._cause(error, now)
        return self._decided(now)

    def _decided(self, now: float) -> list[Action]:
        if self.paging.is_busy:
            self._page(now)
        if self.memory.turn and self._end_turn():
            self._review(now)
            self._dispatch(now)
            self._page(now)
        return self.take_actions()

    def _end_turn(self) -> bool:
        assert self.memory.turn is not None
        number, request = self.memory.turn
        engine = self.engines.get(number)
        if is_over := engine is None or engine.recovery.has_had_turn(request):
            self.memory.turn = None
        return is_over

    def _page(self, now: float) -> None:
        while self.paging.review(now):
            self._review(now)
            self._dispatch(now)

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _cause(self, error: Error, now: float) -> Error:
        """A fault is sticky. After it, every error has that one cause."""
        if self.fault is None and isinstance(error, DeviceFault):
            self.fault = DeviceFault(*error.args)
            self._actions.append(Fault(self.fault))
            for engine in self.engines.values():
                engine.fail(self.fault, now)
            self.memory.fail(self.fault)
            self.paging.fail(self.fault)
        return error if self.fault is None else copy_of(self.fault)

    def _review(self, now: float) -> None:
        """End the waits for memory, if no more will be freed. Follow this with ``_dispatch``."""
        self.memory.review(now)
        is_settled = self.memory.settled
        for engine in self.engines.values():
            if is_settled or self.memory.is_anothers_turn(engine.id):
                engine.recovery.review()
