"""An engine's lanes: which are idle, when there should be more, and their tasks."""

from functools import partial
from typing import Any, Literal

from trt_async.errors import CallbackError, Error, copy_of
from trt_async.scheduling.actions import Action, Decline, Lane, Notify, Task, TaskKind
from trt_async.scheduling.graphs import Backoff, GraphPolicy
from trt_async.scheduling.states import LANE, RELEASE, RUN, LaneState, Move
from trt_async.scheduling.work import Bucket, Request

WORTH_EVICTING = 1 << 20  # Bytes. A smaller buffer is left alone in a shortage.


class LanePool:
    """A lane in ``open`` may get work. One in ``idle`` has none, and no task waiting."""

    def __init__(self, engine: int, most: int, graphs: int, actions: list[Action]) -> None:
        self._engine = engine
        self._most = most
        self._actions = actions
        self.open = [Lane(LaneState.IDLE)]
        self.idle = self.open.copy()  # The most recently used is last.
        self.graphs = GraphPolicy(graphs, partial(self._decline, "graph"))
        self.stopped: Error | None = None  # Why it will do nothing more.
        #: What a callback raised during a task, for which nobody was waiting.
        self.unclaimed: CallbackError | None = None
        self.complete = most == 1  # It has all the lanes that it may have.
        self._opening: Task | None = None
        self._capturing = 0
        self._freeing = 0  # Evictions and closes that have been decided, and are not over.
        self._backoff = Backoff()
        self._declined: set[tuple[str, str]] = set()

    def lease(self, bucket: Bucket) -> Lane:
        """An idle lane: the most recent that has the bucket's graph, or else the most recent."""
        if bucket in self.idle[-1].graphs:
            lane = self.idle.pop()
        else:
            having = [index for index, lane in enumerate(self.idle) if bucket in lane.graphs]
            lane = self.idle.pop(having[-1] if having else -1)
        lane.state = LANE[lane.state, RUN]
        return lane

    def release(self, lane: Lane, now: float) -> None:
        lane.state = LANE[lane.state, RELEASE]
        if lane.tasks:
            self._begin_task(lane, now)
        else:
            self.idle.append(lane)

    # Growing

    def may_grow(self, now: float) -> bool:
        busy = self._opening or self._freeing or self.stopped
        return not (self.complete or busy) and now >= self._backoff.until

    def grow(self) -> None:
        self._opening = Task(self._engine, TaskKind.OPEN, Lane(LaneState.OPENING))
        self._actions.append(self._opening)

    def await_opening(self, waiter: Any) -> None:
        if self._opening and not self.stopped:
            self._opening.waiters.append(waiter)
        else:
            self._actions.append(Notify(waiter))

    # Graphs

    def ran_without_graph(self, lane: Lane, bucket: Bucket, now: float) -> None:
        """Call this before the lane is released. Only one lane at a time is spared to capture."""
        if self.graphs.wants(bucket, now) and not self._capturing and lane in self.open:
            self._capturing += 1
            lane.tasks.appendleft(Task(self._engine, TaskKind.CAPTURE, lane, bucket))

    def warm(self, lane: Lane, bucket: Bucket, example: Request, waiter: Any, now: float) -> None:
        """Give a lane the graph for a bucket or, failing that, run the example without one."""
        if self.stopped or lane not in self.open:
            self._actions.append(Notify(waiter, self.stopped and copy_of(self.stopped)))
        else:
            self._capturing += 1
            self._add_task(
                Task(self._engine, TaskKind.CAPTURE, lane, bucket, example, [waiter]), now
            )

    # Giving memory back

    @property
    def settled(self) -> bool:
        """No lane is on its way in, and no memory on its way out."""
        return not (self._opening or self._freeing or self.stopped)

    def close_lane(self, lane: Lane, error: Error, now: float) -> None:
        self._backoff.refused(now)
        self._decline("lane", str(error))
        if lane in self.open:
            self.open.remove(lane)
            self.complete = False
            self._cancel_tasks(lane, None)
            self._freeing += 1
            self._add_task(Task(self._engine, TaskKind.CLOSE, lane), now)

    def close_spare_lanes(self, error: Error, now: float) -> None:
        """All but the one whose buffers are the likeliest to fit whatever comes."""
        kept = max(self.open, key=lambda lane: lane.largest_buffer)
        for lane in [lane for lane in self.open if lane is not kept and not self.stopped]:
            self.close_lane(lane, error, now)

    def evict_graphs(self, error: Error, now: float) -> bool:
        if will := not self.stopped and any(lane.graphs for lane in self.open):
            self.graphs.evicted(error, now)
            self._evict(now)
        return will

    def evict_buffers(self, now: float) -> bool:
        largest = max(lane.largest_buffer for lane in self.open)
        if will := not self.stopped and largest > WORTH_EVICTING:
            self._evict(now)
        return will

    def refused_memory(self, now: float) -> None:
        self._backoff.refused(now)

    def _evict(self, now: float) -> None:
        for lane in self.open:
            self._freeing += 1
            self._add_task(Task(self._engine, TaskKind.EVICT, lane), now)

    def stop(self, error: Error) -> None:
        """Tasks that have begun will still be reported."""
        self.stopped = error
        for lane in self.open:
            self._cancel_tasks(lane, error)

    # Tasks

    def task_ended(self, task: Task, error: Error | None, now: float) -> None:
        lane, kind = task.lane, task.kind
        self._forget(task)
        if isinstance(error, CallbackError) and kind is not TaskKind.WARM:
            self.unclaimed = error
        if kind is TaskKind.EVICT:
            lane.graphs.clear()
        elif kind is TaskKind.CAPTURE:
            self._captured(task, error, now)
        elif kind is TaskKind.OPEN and error is not None:
            self._backoff.refused(now)
            self._decline("lane", str(error))
        self._notify(task, error if kind is TaskKind.WARM else None)

        if kind is TaskKind.CLOSE or (kind is TaskKind.OPEN and error is not None):
            lane.state = LANE[lane.state, Move.FINISH]
        else:
            if kind is TaskKind.OPEN:
                self.open.append(lane)
                self.complete = len(self.open) >= self._most
            self.release(lane, now)

    def _captured(self, task: Task, error: Error | None, now: float) -> None:
        assert task.bucket is not None
        if error is None:
            task.lane.graphs.add(task.bucket)
        elif not self.stopped:
            self.graphs.failed(task.bucket, error, now)
            if task.example is not None and task.lane in self.open:
                waiters, task.waiters = task.waiters, []
                plain = Task(
                    self._engine, TaskKind.WARM, task.lane, task.bucket, task.example, waiters
                )
                task.lane.tasks.appendleft(plain)

    def _add_task(self, task: Task, now: float) -> None:
        task.lane.tasks.append(task)
        if task.lane in self.idle:
            self.idle.remove(task.lane)
            self._begin_task(task.lane, now)

    def _begin_task(self, lane: Lane, now: float) -> None:
        while lane.tasks:
            task = lane.tasks.popleft()
            if self.stopped or task.bucket in lane.graphs:
                self._forget(task)
                self._notify(task, self.stopped)
                continue
            if task.kind is TaskKind.CAPTURE and task.example is not None:
                assert task.bucket is not None
                if not self.graphs.wants(task.bucket, now, expected=True):
                    self._forget(task)
                    task.kind = TaskKind.WARM
            move = Move.CLOSE if task.kind is TaskKind.CLOSE else Move.MAINTAIN
            lane.state = LANE[lane.state, move]
            self._actions.append(task)
            return
        self.idle.append(lane)

    def _cancel_tasks(self, lane: Lane, error: Error | None) -> None:
        while lane.tasks:
            self._forget(task := lane.tasks.popleft())
            self._notify(task, error)

    def _forget(self, task: Task) -> None:
        self._capturing -= task.kind is TaskKind.CAPTURE
        self._freeing -= task.kind in (TaskKind.EVICT, TaskKind.CLOSE)
        if task is self._opening:
            self._opening = None

    def _notify(self, task: Task, error: Error | None) -> None:
        self._actions += [Notify(waiter, error and copy_of(error)) for waiter in task.waiters]

    def _decline(self, what: Literal["graph", "lane"], reason: str) -> None:
        if (what, reason) not in self._declined:
            if len(self._declined) > 256:
                self._declined.clear()
            self._declined.add((what, reason))
            self._actions.append(Decline(self._engine, what, reason))
