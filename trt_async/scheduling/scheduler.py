"""The scheduler of one harness: events in, actions out.

Each method is one event, given with the time, and returns the actions that follow from it. The
caller serialises the calls. This class routes an event to its engine, and deals with what engines
share: the GPU's memory, and its failure.
"""

from typing import Any

from trt_async.errors import DeviceFault, Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import Action, Fault, Lane, Notify, Run, Task, TaskKind
from trt_async.scheduling.counts import Traffic
from trt_async.scheduling.engine import EngineScheduler
from trt_async.scheduling.memory import MemoryPolicy
from trt_async.scheduling.states import ENGINE, Move
from trt_async.scheduling.work import Bucket, Limits, Request


class Scheduler:
    def __init__(self) -> None:
        self.engines: dict[int, EngineScheduler] = {}  # An engine stays until it is closed.
        self.fault: DeviceFault | None = None
        self._actions: list[Action] = []
        self._traffic = Traffic()
        self.memory = MemoryPolicy(self._actions)

    def add_engine(self, number: int, limits: Limits) -> EngineScheduler:
        """The engine starts with one idle lane."""
        engine = EngineScheduler(number, limits, self.memory, self._traffic, self._actions)
        self.engines[number] = engine
        self.memory.pools.append(engine.lanes)
        return engine

    # Requests

    def submit(self, engine: EngineScheduler, request: Request, now: float) -> list[Action]:
        engine.submit(request, now)
        return self.take_actions() if self._actions else []

    def cancel(self, engine: EngineScheduler, request: Request, now: float) -> list[Action]:
        engine.cancel(request, now)
        return self.take_actions()

    def expire(self, engine: EngineScheduler, request: Request, now: float) -> list[Action]:
        """The scheduler has no clock, so a request's waiter calls this at the deadline."""
        engine.expire(request, now)
        return self.take_actions()

    def revisit(self, engine: EngineScheduler, now: float) -> list[Action]:
        engine.revisit(now)
        return self.take_actions()

    # Batches

    def finished(self, batch: Run, error: Error | None, seconds: float, now: float) -> list[Action]:
        """The GPU is done with a batch, having taken ``seconds`` if all went well."""
        engine = self.engines.get(batch.engine)
        if engine is None:  # A caller may see its batch end only after an abort.
            return []
        if error is None:
            engine.finished(batch, None, seconds, now)
        else:
            engine.finished(batch, self._cause(error, now), seconds, now)
            self._review(now)
        return self.take_actions()

    # Lanes

    def grow(self, engine: EngineScheduler, waiter: Any, now: float) -> list[Action]:
        """Open one more lane if that is allowed, and notify the waiter either way."""
        if engine.may_grow(now):
            engine.lanes.grow()
        engine.lanes.await_opening(waiter)
        return self.take_actions()

    def warm(
        self,
        engine: EngineScheduler,
        lane: Lane,
        bucket: Bucket,
        example: Request,
        waiter: Any,
        now: float,
    ) -> list[Action]:
        engine.lanes.warm(lane, bucket, example, waiter, now)
        return self.take_actions()

    def readied(
        self, engine: EngineScheduler, bucket: Bucket, example: Request, now: float
    ) -> list[Action]:
        """From now on, pad the batches of smaller buckets to this one, which has been warmed."""
        engine.lanes.readied(bucket, example)
        return []

    def lane_changed(
        self, task: Task, error: Error | None, seconds: float, now: float
    ) -> list[Action]:
        """A task is over. A capture also says how many seconds its graph takes."""
        engine = self.engines[task.engine]
        if task.bucket is not None:
            task.bucket.measured(seconds, alone=not self._traffic.running)
        if task.kind in (TaskKind.EVICT, TaskKind.CLOSE, TaskKind.OPEN, TaskKind.COMPILE):
            self.memory.freed_at = now
        engine.lanes.task_ended(task, error and self._cause(error, now), now)
        self._review(now)
        engine.dispatch(now)
        return self.take_actions()

    # Memory

    def freed(self, now: float) -> list[Action]:
        """Note that memory was freed elsewhere, so a recent failed allocation may be retried."""
        self.memory.freed_at = now
        return []

    def claim(self, waiter: Any, error: OutOfMemory, tried: float, now: float) -> list[Action]:
        """Ask for memory for a load or a warm-up that lacked it. Follow this with ``release``."""
        if self.fault is not None:
            return [Notify(waiter, copy_of(self.fault))]
        self.memory.claim(waiter, error, tried, now)
        self._review(now)
        return self.take_actions()

    def release(self, waiter: Any, now: float) -> list[Action]:
        self.memory.release(waiter)
        return []

    # The end

    def close(
        self, engine: EngineScheduler, refusal: Error, drain: bool, now: float
    ) -> list[Action]:
        """With ``drain``, the accepted requests are answered first. Without, they fail."""
        (engine.drain if drain else engine.abort)(refusal, now)
        return self.take_actions()

    def closed(self, engine: EngineScheduler, now: float) -> list[Action]:
        engine.state = ENGINE[engine.state, Move.FINISH]
        self._traffic.running -= len(engine.running)
        engine.running.clear()
        del self.engines[engine.id]
        self.memory.pools.remove(engine.lanes)
        self.memory.freed_at = now
        self._review(now)
        return self.take_actions()

    def failed(self, error: Error, now: float) -> list[Action]:
        """Report an error from work outside the scheduler, in case it is a fault of the GPU."""
        self._cause(error, now)
        return self.take_actions()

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
            self.memory.notify(self.fault)
        return error if self.fault is None else copy_of(self.fault)

    def _review(self, now: float) -> None:
        self.memory.review(now)
        if self.memory.settled:
            for engine in self.engines.values():
                if engine.paused:
                    engine.paused = False
                    engine.dispatch(now)
