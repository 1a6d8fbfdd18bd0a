"""An engine's lanes: which are idle, when there should be more, and their tasks.

A graph is made in three tasks, and only one graph at a time. The lane takes a sample, the kernels
are compiled while it goes on serving, and then it captures. Only the second step is slow.
"""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from trt_async.errors import CallbackError, Error, copy_of
from trt_async.scheduling.actions import (
    Action,
    Decline,
    Discard,
    Evicted,
    Lane,
    Notify,
    Run,
    Task,
    TaskKind,
)
from trt_async.scheduling.graphs import Backoff, GraphPolicy
from trt_async.scheduling.states import LANE, RELEASE, RUN, LaneState, Move
from trt_async.scheduling.work import Bucket, Group, Request

WORTH_EVICTING = 1 << 20  # Bytes. A smaller buffer is left alone in a shortage.

_DRAFTING = (TaskKind.SAMPLE, TaskKind.COMPILE, TaskKind.CAPTURE)


class LanePool:
    """A lane in ``open`` may get work. One in ``idle`` has none, and no task waiting."""

    def __init__(self, engine: int, most: int, graphs: int, actions: list[Action]) -> None:
        self._engine = engine
        self._most = most
        self._actions = actions
        self.open = [Lane(LaneState.IDLE)]
        self.idle = self.open.copy()  # The most recently used is last.
        self.graphs = GraphPolicy(graphs, partial(self._decline, "graph"), self._retire)
        self.stopped: Error | None = None  # Why the pool has stopped, if it has.
        #: What a callback raised during a task, for which nobody was waiting.
        self.unclaimed: CallbackError | None = None
        self.complete = most == 1  # It has all the lanes that it may have.
        #: The buckets that were compiled at load, with their examples. Every new lane gets their
        #: graphs before it serves, and the batches of smaller buckets are padded to them.
        self.ready: dict[Bucket, Request] = {}
        # Buckets that the load allocated memory for, before any request needed it.
        self._provisional: list[Bucket] = []
        self._opening: Task | None = None
        self._drafting: Task | None = None  # The present step of the graph that is being made.
        self._compiled: Task | None = None  # A capture that is held back while a lane opens.
        self._warm_ups: deque[Task] = deque()
        self._freeing = 0  # Evictions and closes that have been decided, and are not over.
        self._backoff = Backoff()
        self._declined: set[tuple[str, str]] = set()

    def lease(self, group: Group, bucket: Bucket) -> Lane:
        """Take the most recently used of the idle lanes that have the smallest usable graph."""
        if bucket in self.idle[-1].graphs:
            lane = self.idle.pop()
        else:
            usable = [bucket, *group.larger(bucket)]
            having = (each for b in usable for each in reversed(self.idle) if b in each.graphs)
            self.idle.remove(lane := next(having, self.idle[-1]))
        lane.state = LANE[lane.state, RUN]
        return lane

    def pad(self, batch: Run) -> None:
        """Move a batch whose bucket has no graph on its lane to a larger one that is ready."""
        larger = batch.parts[0][0].group.larger(batch.bucket)
        ready = [bucket for bucket in larger if bucket in batch.lane.graphs]
        if self.graphs.is_on_its_way(batch.bucket):
            # The kernels of a shape serve every placement of its tensors.
            ready += [b for b in larger if any(b.shape == other.shape for other in self.ready)]
        if ready:
            batch.fitting, batch.bucket = batch.bucket, ready[0]

    def release(self, lane: Lane, now: float) -> None:
        lane.state = LANE[lane.state, RELEASE]
        if self.stopped:  # It may have been about to close.
            self._cancel_tasks(lane, self.stopped)
        if lane.tasks:
            self._begin_task(lane)
        else:
            self.idle.append(lane)

    # Growing

    def may_grow(self, now: float) -> bool:
        busy = self._opening or self._freeing or self.stopped
        return not (self.complete or busy) and now >= self._backoff.until

    def grow(self) -> None:
        graphs = {b: example for b, example in self.ready.items() if self.graphs.has_admitted(b)}
        self._opening = Task(self._engine, TaskKind.OPEN, Lane(LaneState.OPENING), graphs=graphs)
        self._actions.append(self._opening)

    def await_opening(self, waiter: Any) -> None:
        if self._opening and not self.stopped:
            self._opening.waiters.append(waiter)
        else:
            self._actions.append(Notify(waiter))

    # Graphs

    def ran_without_graph(self, lane: Lane, bucket: Bucket, source: Bucket, now: float) -> None:
        """Note that a batch which fitted ``bucket`` ran in ``source``, and perhaps start a graph.

        Call this before the batch's lane is released.
        """
        self.graphs.missed(bucket)
        if self._drafting or lane not in self.open:
            return
        if self.graphs.wants(bucket, now, may_evict=not self._opening):
            self._drafting = Task(self._engine, TaskKind.SAMPLE, lane, bucket, source=source)
            lane.tasks.appendleft(self._drafting)

    def warm(self, lane: Lane, bucket: Bucket, example: Request, waiter: Any, now: float) -> None:
        """Give a lane the graph for a bucket or, failing that, run the example without one."""
        self._warm_ups.append(Task(self._engine, TaskKind.SAMPLE, lane, bucket, example, [waiter]))
        self._next_warm_up(now)

    def readied(self, bucket: Bucket, example: Request) -> None:
        self._provisional.append(bucket)
        if any(bucket in lane.graphs for lane in self.open):
            self.ready[bucket] = example

    def _next_warm_up(self, now: float) -> None:
        while self._warm_ups and (self.stopped or not self._drafting):
            task = self._warm_ups.popleft()
            assert task.bucket is not None
            if self.stopped or task.lane not in self.open or task.bucket in task.lane.graphs:
                self._notify(task, self.stopped)
                continue
            if self.graphs.wants(task.bucket, now, expected=True):
                self._drafting = task
            else:
                task.kind = TaskKind.WARM
            self._add_task(task, now)

    def _drafted(self, task: Task, error: Error | None, now: float) -> None:
        """One step of a graph is over. Take the next, or end the draft."""
        lane, bucket = task.lane, task.bucket
        assert bucket is not None
        serving = not self.stopped and lane in self.open
        if error is None and task.kind is TaskKind.CAPTURE:
            lane.graphs.add(bucket)
            self.graphs.captured()
        elif error is None and serving:
            if task.kind is TaskKind.SAMPLE:
                self._drafting = replace(task, kind=TaskKind.COMPILE)
                self._actions.append(self._drafting)
            else:
                self._drafting = self._compiled = replace(task, kind=TaskKind.CAPTURE)
                self._capture(now)
            return
        elif error is not None and not self.stopped:
            self.graphs.failed(bucket, error, now)
            if task.example is not None and serving:
                self._add_task(replace(task, kind=TaskKind.WARM, draft=None), now)
                task.waiters = []
        self._end_draft(task, self.stopped)
        self._next_warm_up(now)

    def _capture(self, now: float) -> None:
        """Start the pending capture, unless a lane is opening.

        An opening lane makes contexts. A capture would wait for those, and so stop its own lane
        from serving.
        """
        if self._compiled and not self._opening:
            task, self._compiled = self._compiled, None
            if task.lane in self.open:
                self._add_task(task, now)
            else:
                self._end_draft(task, None)
                self._next_warm_up(now)

    def _end_draft(self, task: Task, error: Error | None) -> None:
        self._drafting = self._compiled = None
        if task.draft is not None:
            self._actions.append(Discard(self._engine, task.draft))
        self._notify(task, error)

    def _retire(self, buckets: set[Bucket], now: float) -> None:
        self._actions.append(Evicted(self._engine, next(iter(buckets))))
        for lane in self.open:
            for bucket in buckets & lane.graphs:
                self._add_task(Task(self._engine, TaskKind.RETIRE, lane, bucket), now)

    # Giving memory back

    @property
    def settled(self) -> bool:
        """Whether no lane is opening, and no task that will free memory is under way."""
        compiling = self._drafting and self._drafting.kind is TaskKind.COMPILE
        return not (self._opening or compiling or self._freeing or self.stopped)

    def close_lane(self, lane: Lane, error: Error, now: float) -> None:
        self._backoff.refused(now)
        self._decline("lane", str(error))
        if lane in self.open:
            self.open.remove(lane)
            self.complete = False
            self._cancel_tasks(lane, None)
            self._freeing += 1
            self._add_task(Task(self._engine, TaskKind.CLOSE, lane), now)
            self._next_warm_up(now)

    def close_spare_lanes(self, error: Error, now: float) -> None:
        """Close every lane but the one with the largest buffer, which fits the most batches."""
        kept = max(self.open, key=lambda lane: lane.largest_buffer)
        for lane in [lane for lane in self.open if lane is not kept and not self.stopped]:
            self.close_lane(lane, error, now)

    def evict_graphs(self, error: Error, now: float) -> bool:
        if will := not self.stopped and any(lane.graphs for lane in self.open):
            self.graphs.lacked_memory(error, now)
            self._evict(now)
        return will

    def evict_buffers(self, now: float) -> bool:
        largest = max(lane.largest_buffer for lane in self.open)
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
        for lane in self.open:
            self._freeing += 1
            self._add_task(Task(self._engine, TaskKind.EVICT, lane), now)

    def stop(self, error: Error, now: float) -> None:
        """Tasks that have begun will still be reported."""
        self.stopped = error
        for lane in self.open:
            self._cancel_tasks(lane, error)
        if self._compiled:
            self._end_draft(self._compiled, error)
        self._next_warm_up(now)

    # Tasks

    def task_ended(self, task: Task, error: Error | None, now: float) -> None:
        lane, kind = task.lane, task.kind
        self._freeing -= kind in (TaskKind.EVICT, TaskKind.CLOSE)
        if isinstance(error, CallbackError) and kind is not TaskKind.WARM:
            self.unclaimed = error
        if kind in _DRAFTING:
            self._drafted(task, error, now)
        else:
            self._notify(task, error if kind is TaskKind.WARM else None)

        if kind is TaskKind.OPEN:
            self._opened(task, error, now)
        elif kind is TaskKind.CLOSE:
            lane.state = LANE[lane.state, Move.FINISH]
        elif kind is not TaskKind.COMPILE:
            if kind is TaskKind.EVICT:
                lane.graphs.clear()
            elif kind is TaskKind.RETIRE:
                lane.graphs.discard(task.bucket)
            self.release(lane, now)

    def _opened(self, task: Task, error: Error | None, now: float) -> None:
        self._opening, lane = None, task.lane
        if error is None:
            lane.graphs.update(task.graphs)
            self.open.append(lane)
            self.complete = len(self.open) >= self._most
            self.release(lane, now)
        else:
            self._backoff.refused(now)
            self._decline("lane", str(error))
            lane.state = LANE[lane.state, Move.FINISH]
        self._capture(now)

    def _add_task(self, task: Task, now: float) -> None:
        task.lane.tasks.append(task)
        if task.lane in self.idle:
            self.idle.remove(task.lane)
            self._begin_task(task.lane)

    def _begin_task(self, lane: Lane) -> None:
        task = lane.tasks.popleft()
        move = Move.CLOSE if task.kind is TaskKind.CLOSE else Move.MAINTAIN
        lane.state = LANE[lane.state, move]
        self._actions.append(task)

    def _cancel_tasks(self, lane: Lane, error: Error | None) -> None:
        while lane.tasks:
            task = lane.tasks.popleft()
            self._freeing -= task.kind in (TaskKind.EVICT, TaskKind.CLOSE)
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
