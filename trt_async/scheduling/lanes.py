"""The lanes of one GPU, as the scheduler knows them, and which engine is using each.

An engine has an instance on each lane that it uses. A new one goes on the first lane of its size
class that it is not using yet. So the engines of a class share as much as they can.
"""

from collections.abc import Callable

from trt_async.scheduling.actions import Action, InstanceEntry, LaneEntry, LaneKey, Task
from trt_async.scheduling.states import IDLE, LANE, RELEASE, Move


class LaneTable:
    """An instance that serves is in its engine's ``idle`` list just when its lane is idle."""

    def __init__(self, actions: list[Action]) -> None:
        self.entries: dict[LaneKey, LaneEntry] = {}
        self._actions = actions

    def __getitem__(self, key: LaneKey) -> LaneEntry:
        return self.entries.setdefault(key, LaneEntry(key))

    def serve(self, instance: InstanceEntry) -> None:
        instance.lane.instances.append(instance)
        if instance.lane.state is IDLE:
            instance.idle.append(instance)

    def withdraw(self, instance: InstanceEntry) -> None:
        instance.lane.instances.remove(instance)
        if instance.lane.state is IDLE:
            instance.idle.remove(instance)

    def occupy(self, instance: InstanceEntry, move: Move) -> None:
        lane = instance.lane
        lane.state, lane.user = LANE[lane.state, move], instance
        for each in lane.instances:
            each.idle.remove(each)

    def release(self, lane: LaneEntry) -> None:
        lane.state, lane.user = LANE[lane.state, RELEASE], None
        for each in lane.instances:
            each.idle.append(each)
        if lane.tasks:
            self._begin_task(lane)

    def add_task(self, task: Task, *, first: bool = False) -> None:
        """Tasks go before the lane's next batch."""
        lane = task.instance.lane
        (lane.tasks.appendleft if first else lane.tasks.append)(task)
        if lane.state is IDLE:
            self._begin_task(lane)

    def has_work_of(self, engine: int) -> bool:
        return any(
            (lane.user and lane.user.engine == engine)
            or any(t.engine == engine for t in lane.tasks)
            for lane in self.entries.values()
        )

    def take_tasks(self, chosen: Callable[[Task], bool]) -> list[Task]:
        """Remove tasks that have not begun."""
        taken = [task for lane in self.entries.values() for task in lane.tasks if chosen(task)]
        for task in taken:
            task.instance.lane.tasks.remove(task)
        return taken

    def _begin_task(self, lane: LaneEntry) -> None:
        task = lane.tasks.popleft()
        self.occupy(task.instance, Move.MAINTAIN)
        self._actions.append(task)
