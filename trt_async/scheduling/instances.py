"""An engine's instances: which are idle, when there should be more, and their tasks.

A graph is made in three tasks, and only one graph at a time. The instance takes a sample, the
kernels are compiled while its lane goes on serving, and then it captures. Only the second is slow.

One thread of the engine's compiles, opens and closes. An opening or a close that began during a
compilation would wait for that thread, and keep other engines off its lane meanwhile. So it is
deferred until the compilation is over.
"""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal

from trt_async.errors import CallbackError, Error, copy_of
from trt_async.scheduling.actions import (
    Action,
    Decline,
    Discard,
    Evicted,
    InstanceEntry,
    LaneEntry,
    Notify,
    Run,
    Task,
    TaskKind,
)
from trt_async.scheduling.graphs import Backoff, GraphPolicy
from trt_async.scheduling.lanes import LaneTable
from trt_async.scheduling.states import RUN
from trt_async.scheduling.work import Bucket, Group, Limits, Request

WORTH_EVICTING = 1 << 20  # Bytes. A smaller buffer is left alone in a shortage.

_DRAFTING = (TaskKind.SAMPLE, TaskKind.COMPILE, TaskKind.CAPTURE)
_DEFERRABLE = (TaskKind.OPEN, TaskKind.CLOSE)


class Instances:
    """An instance in ``open`` may be given work. It is also in ``idle`` while its lane is."""

    def __init__(
        self, engine: int, limits: Limits, lanes: LaneTable, actions: list[Action]
    ) -> None:
        self._engine = engine
        self._most = limits.lanes
        self._size_class = limits.size_class
        self._lanes = lanes
        self._actions = actions
        self.idle: list[InstanceEntry] = []  # The most recently used is last.
        self.open: list[InstanceEntry] = []
        self.graphs = GraphPolicy(limits.graphs, partial(self._decline, "graph"), self._retire)
        self.stopped: Error | None = None  # Why they have stopped, if they have.
        #: What a callback raised during a task, for which nobody was waiting.
        self.unclaimed: CallbackError | None = None
        #: The buckets that were compiled at load, with their examples. Every new instance gets
        #: their graphs before it serves, and the batches of smaller buckets are padded to them.
        self.ready: dict[Bucket, Request] = {}
        # Buckets that the load allocated memory for, before any request needed it.
        self._provisional: list[Bucket] = []
        self._opening: Task | None = None
        self._deferred: list[Task] = []  # These wait for a compilation to end.
        self._drafting: Task | None = None  # The present step of the graph that is being made.
        self._compiled: Task | None = None  # A capture that waits for an opening to end.
        self._warm_ups: deque[Task] = deque()
        self._freeing = 0  # Evictions and closes that have been decided, and are not over.
        self._backoff = Backoff()
        self._declined: set[tuple[str, str]] = set()
        self._serve(self._new_instance())

    def _new_instance(self) -> InstanceEntry:
        keys = ((self._size_class, place) for place in count())
        used = {instance.lane.key for instance in self.open}
        lane = self._lanes[next(key for key in keys if key not in used)]
        return InstanceEntry(self._engine, lane, self.idle)

    def _serve(self, instance: InstanceEntry) -> None:
        self.open.append(instance)
        self.complete = len(self.open) >= self._most  # It has all that it may have.
        self._lanes.serve(instance)

    def lease(self, group: Group, bucket: Bucket) -> InstanceEntry:
        """Take the most recently used of the idle instances that have the smallest usable graph."""
        instance = self.idle[-1]
        if bucket not in instance.graphs:
            usable = [bucket, *group.larger(bucket)]
            having = (each for b in usable for each in reversed(self.idle) if b in each.graphs)
            instance = next(having, instance)
        self._lanes.occupy(instance, RUN)
        return instance

    @property
    def kept_waiting(self) -> bool:
        """Whether another engine is using one of its lanes."""
        return any(each.lane.user not in (None, each) for each in self.open)

    def pad(self, batch: Run) -> None:
        """Move a batch whose instance has no graph for its bucket to a larger one that is ready."""
        larger = batch.parts[0][0].group.larger(batch.bucket)
        ready = [bucket for bucket in larger if bucket in batch.instance.graphs]
        if self.graphs.is_on_its_way(batch.bucket):
            ready += [bucket for bucket in larger if bucket in self.ready]
        if ready:
            batch.fitting, batch.bucket = batch.bucket, ready[0]

    # Growing

    def may_grow(self, now: float) -> bool:
        busy = self._opening or self._freeing or self.stopped
        return not (self.complete or busy) and now >= self._backoff.until

    def grow(self) -> None:
        graphs = {b: example for b, example in self.ready.items() if self.graphs.has_admitted(b)}
        self._opening = Task(self._engine, TaskKind.OPEN, self._new_instance(), graphs=graphs)
        self._add_or_defer(self._opening)

    def _add_or_defer(self, task: Task) -> None:
        if self._is_compiling:
            self._deferred.append(task)
        else:
            self._lanes.add_task(task)

    @property
    def _is_compiling(self) -> bool:
        return self._drafting is not None and self._drafting.kind is TaskKind.COMPILE

    def await_opening(self, waiter: Any) -> None:
        if self._opening and not self.stopped:
            self._opening.waiters.append(waiter)
        else:
            self._actions.append(Notify(waiter))

    # Graphs

    def ran_without_graph(
        self, instance: InstanceEntry, bucket: Bucket, source: Bucket, now: float
    ) -> None:
        """Note that a batch which fitted ``bucket`` ran in ``source``, and perhaps start a graph.

        Call this before the batch's lane is released.
        """
        self.graphs.missed(bucket)
        if self._drafting or instance not in self.open:
            return
        if self.graphs.wants(bucket, now, may_evict=not self._opening):
            self._drafting = Task(self._engine, TaskKind.SAMPLE, instance, bucket, source=source)
            self._lanes.add_task(self._drafting, first=True)

    def warm(
        self, instance: InstanceEntry, bucket: Bucket, example: Request, waiter: Any, now: float
    ) -> None:
        """Give an instance the graph for a bucket or, failing that, run the example without one."""
        self._warm_ups.append(
            Task(self._engine, TaskKind.SAMPLE, instance, bucket, example, [waiter])
        )
        self._next_warm_up(now)

    def measure(
        self, bucket: Bucket, example: Request, shapes: dict[str, Any], waiter: Any
    ) -> None:
        if self.stopped:
            self._actions.append(Notify(waiter, None))
        else:
            instance, kind = (self.idle or self.open)[0], TaskKind.MEASURE
            task = Task(self._engine, kind, instance, bucket, example, [waiter], shapes=shapes)
            self._lanes.add_task(task)

    def readied(self, bucket: Bucket, example: Request) -> None:
        self._provisional.append(bucket)
        if any(bucket in instance.graphs for instance in self.open):
            self.ready[bucket] = example

    def _next_warm_up(self, now: float) -> None:
        while self._warm_ups and (self.stopped or not self._drafting):
            task = self._warm_ups.popleft()
            assert task.bucket is not None
            if (
                self.stopped
                or task.instance not in self.open
                or task.bucket in task.instance.graphs
            ):
                self._notify(task, self.stopped)
                continue
            if self.graphs.wants(task.bucket, now, expected=True):
                self._drafting = task
            else:
                task.kind = TaskKind.WARM
            self._lanes.add_task(task)

    def _drafted(self, task: Task, error: Error | None, now: float) -> None:
        """One step of a graph is over. Take the next, or end the draft."""
        instance, bucket = task.instance, task.bucket
        assert bucket is not None
        serving = not self.stopped and instance in self.open
        if error is None and task.kind is TaskKind.CAPTURE:
            instance.graphs.add(bucket)
            self.graphs.captured()
        elif error is None and serving:
            if task.kind is TaskKind.SAMPLE:
                self._drafting = replace(task, kind=TaskKind.COMPILE)
                self._actions.append(self._drafting)
                self._deferred = self._take_tasks(lambda each: each.kind in _DEFERRABLE)
            else:
                self._drafting = self._compiled = replace(task, kind=TaskKind.CAPTURE)
                self._capture(now)
            return
        elif error is not None and not self.stopped:
            self.graphs.failed(bucket, error, now)
            if task.example is not None and serving:
                self._lanes.add_task(replace(task, kind=TaskKind.WARM, draft=None))
                task.waiters = []
        self._end_draft(task, self.stopped)
        self._next_warm_up(now)

    def _capture(self, now: float) -> None:
        """Start the pending capture, unless an instance is opening.

        That makes contexts. A capture would wait for those, and so stop its own lane from serving.
        """
        if self._compiled and not self._opening:
            task, self._compiled = self._compiled, None
            if task.instance in self.open:
                self._lanes.add_task(task)
            else:
                self._end_draft(task, None)
                self._next_warm_up(now)

    def _end_draft(self, task: Task, error: Error | None) -> None:
        self._drafting = self._compiled = None
        if task.draft is not None:
            self._actions.append(Discard(self._engine, task.draft))
        self._notify(task, error)

    def give_up_graph(self, bucket: Bucket, error: Error, now: float) -> None:
        """Go without a graph which turns out to be wrong for some values of its inputs."""
        self.graphs.failed(bucket, error, now)
        self.ready.pop(bucket, None)
        self._retire(bucket)

    def _retire(self, bucket: Bucket) -> None:
        self._actions.append(Evicted(self._engine, bucket))
        for instance in self.open:
            if bucket in instance.graphs:
                self._lanes.add_task(Task(self._engine, TaskKind.RETIRE, instance, bucket))

    # Giving memory back

    @property
    def settled(self) -> bool:
        """Whether no instance is opening, and no task that will free memory is under way."""
        return not (self._opening or self._is_compiling or self._freeing or self.stopped)

    @property
    def is_drafting(self) -> bool:
        return self._drafting is not None

    @property
    def is_working(self) -> bool:
        """Whether a batch or a task of its has begun, or waits for a lane."""
        return bool(self._drafting or self._opening or self._lanes.has_work_of(self._engine))

    def close(self, instance: InstanceEntry, error: Error, now: float) -> None:
        self._backoff.refused(now)
        self._decline("lane", str(error))
        if instance in self.open:
            self.open.remove(instance)
            self._lanes.withdraw(instance)
            self.complete = False
            self._cancel(self._take_tasks(lambda task: task.instance is instance), None)
            self._freeing += 1
            self._add_or_defer(Task(self._engine, TaskKind.CLOSE, instance))
            self._next_warm_up(now)

    def close_spares(self, staying: Container[LaneEntry], error: Error, now: float) -> LaneEntry:
        """Close every instance but one, and return that one's lane.

        A lane's memory is freed only when every engine has left it. So the choice is a lane that
        is ``staying`` anyway, and then the largest buffer, which fits the most batches.
        """
        kept = max(self.open, key=lambda each: (each.lane in staying, each.largest_buffer))
        unopened = self._take_tasks(lambda task: task is self._opening)
        for instance in [each for each in self.open if each is not kept]:
            self.close(instance, error, now)
        for task in unopened:  # An opening that has not begun is refused its memory now.
            self._notify(task, None)
            self._opened(task, error, now)
        return kept.lane

    def evict_graphs(self, error: Error, now: float) -> bool:
        if will := not self.stopped and any(instance.graphs for instance in self.open):
            self.graphs.lacked_memory(error, now)
            self._evict(now)
        return will

    def evict_buffers(self, now: float) -> bool:
        largest = max(instance.largest_buffer for instance in self.open)
        if will := not self.stopped and largest > WORTH_EVICTING:
            self._evict(now)
        return will

    def evict_provisional(self, now: float) -> None:
        """Free the buffers that the load allocated for full batches, if none has run recently."""
        if self._provisional and not any(bucket.uses for bucket in self._provisional):
            self.evict_buffers(now)

    def refused_memory(self, now: float) -> None:
        self._backoff.refused(now)

    def _evict(self, now: float) -> None:
        self.ready.clear()  # Padding takes memory too.
        self._provisional.clear()
        for instance in self.open:
            self._freeing += 1
            self._lanes.add_task(Task(self._engine, TaskKind.EVICT, instance))

    def stop(self, error: Error, now: float) -> None:
        """Tasks that have begun will still be reported."""
        self.stopped = error
        self._cancel(self._take_tasks(lambda task: True), error)
        if self._compiled:
            self._end_draft(self._compiled, error)
        self._next_warm_up(now)

    def leave(self) -> None:
        """The engine is gone. After an interrupt, a lane may not have been released."""
        for instance in self.open:
            self._lanes.withdraw(instance)
        for lane in self._lanes.entries.values():
            if lane.user and lane.user.engine == self._engine:
                self._lanes.release(lane)

    # Tasks

    def task_ended(self, task: Task, error: Error | None, now: float) -> None:
        instance, kind = task.instance, task.kind
        self._freeing -= kind in (TaskKind.EVICT, TaskKind.CLOSE)
        if isinstance(error, CallbackError) and kind is not TaskKind.WARM:
            self.unclaimed = error
        if kind in _DRAFTING:
            self._drafted(task, error, now)
        else:
            self._notify(task, error if kind is TaskKind.WARM else None)

        if kind is TaskKind.OPEN:
            self._opened(task, error, now)
        elif kind is TaskKind.EVICT:
            instance.graphs.clear()
        elif kind is TaskKind.RETIRE:
            instance.graphs.discard(task.bucket)
        if kind is not TaskKind.COMPILE:
            self._lanes.release(instance.lane)
        else:
            while self._deferred:
                self._lanes.add_task(self._deferred.pop(0))

    def task_postponed(self, task: Task, now: float) -> None:
        """A step of a graph, or a warm-up, lacked memory that is on its way. It has not failed."""
        if task is self._drafting:
            self._end_draft(replace(task, waiters=[]), None)
            self._next_warm_up(now)
        self._lanes.release(task.instance.lane)

    def _opened(self, task: Task, error: Error | None, now: float) -> None:
        self._opening = None
        if error is None:
            task.instance.graphs.update(task.graphs)
            self._serve(task.instance)
        else:
            self._backoff.refused(now)
            self._decline("lane", str(error))
        self._capture(now)

    def _take_tasks(self, chosen: Callable[[Task], bool]) -> list[Task]:
        """Remove some of this engine's tasks that have not begun."""
        taken = [task for task in self._deferred if chosen(task)]
        self._deferred = [task for task in self._deferred if task not in taken]
        return taken + self._lanes.take_tasks(lambda t: t.engine == self._engine and chosen(t))

    def _cancel(self, tasks: list[Task], error: Error | None) -> None:
        for task in tasks:
            self._freeing -= task.kind in (TaskKind.EVICT, TaskKind.CLOSE)
            if task is self._opening:
                self._opening = None
            if task is self._drafting:
                self._end_draft(task, error)
            else:
                self._notify(task, error)

    def _notify(self, task: Task, error: Error | None) -> None:
        self._actions += [Notify(waiter, error and copy_of(error)) for waiter in task.waiters]

    def _decline(self, what: Literal["graph", "lane"], reason: str) -> None:
        if (what, reason) not in self._declined:
            if len(self._declined) > 256:
                self._declined.clear()
            self._declined.add((what, reason))
            self._actions.append(Decline(self._engine, what, reason))
