"""What worker threads do for the dispatcher. Each piece of work ends in one report."""

from collections.abc import Callable
from contextlib import closing
from typing import cast

from trt_async.errors import Error, OutOfMemory
from trt_async.execution.device import Device
from trt_async.execution.job import Job, as_error
from trt_async.execution.lane import Lane
from trt_async.execution.replica import Replica
from trt_async.runtime.ranges import Ranges
from trt_async.runtime.served import Served
from trt_async.scheduling.actions import Action, Task, TaskKind
from trt_async.scheduling.scheduler import Scheduler
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout

BESIDE_LANES = (TaskKind.OPEN, TaskKind.COMPILE, TaskKind.CLOSE)


class Work:
    def __init__(
        self, device: Device, scheduler: Scheduler, step: Callable[..., None], ranges: Ranges | None
    ) -> None:
        self._ranges = ranges
        self._device = device
        self._scheduler = scheduler
        self._step = step

    def run(self, lane: Lane, job: Job) -> None:
        """On the lane's worker, see a job to its end."""
        if not lane.take_over(job) or job.batch is None:  # An interrupt kept it from the scheduler.
            return
        scheduler, batch = self._scheduler, job.batch
        try:
            lane.run(job)
        except BaseException as exception:
            batch.lane.largest_buffer, batch.final = lane.largest_buffer, job.final
            if isinstance(exception, OutOfMemory) and self._device.outputs.flush():
                self._step(scheduler.freed)
            self._step(scheduler.finished, batch, as_error(exception), 0.0)
        else:
            if job.replay is None:
                batch.lane.largest_buffer = lane.largest_buffer
            self._step(scheduler.finished, batch, None, job.seconds)

    def perform(self, served: Served, task: Task) -> None:
        """On the replica's worker for the kinds in ``BESIDE_LANES``, and else on the lane's."""
        seconds = 0.0
        end_range = self._ranges and self._ranges.begin(f"{task.kind} {served.replica.name}", 0)
        try:
            if task.kind is TaskKind.OPEN:
                graphs = cast(dict[Layout, Call], task.graphs)
                served.lanes[task.lane] = served.replica.open_lane(graphs)
                task.lane.largest_buffer = served.lanes[task.lane].largest_buffer
            elif task.kind is TaskKind.CLOSE:
                served.replica.close_lane(served.lanes.pop(task.lane))
            elif task.kind is TaskKind.COMPILE:
                served.replica.compile(task.draft)
            else:
                seconds = _maintain(served.replica, served.lanes[task.lane], task)
        except BaseException as exception:
            self._step(self._ended, served, task, as_error(exception), 0.0)
        else:
            self._step(self._ended, served, task, None, seconds)
        finally:
            if end_range:
                end_range()

    def _ended(
        self, served: Served, task: Task, error: Error | None, seconds: float, now: float
    ) -> list[Action]:
        served.reporter.task_ended(task, now)
        return self._scheduler.lane_changed(task, error, seconds, now)


def _maintain(replica: Replica, lane: Lane, task: Task) -> float:
    layout, example = cast(Layout, task.bucket), cast(Call, task.example)
    try:
        match task.kind:
            case TaskKind.SAMPLE:
                task.draft = lane.sample(layout, cast(Call | Layout, task.source or example))
                replica.keep(task.draft)
            case TaskKind.CAPTURE:
                with closing(task.draft):
                    return lane.capture(task.draft)
            case TaskKind.WARM:
                lane.try_out(layout, example, "infer")
            case TaskKind.RETIRE:
                if replay := lane.replays.pop(layout, None):  # A shortage may have taken it.
                    replica.keep(replay)
                    replica.discard_soon(replay)
            case _:
                lane.evict()
        return 0.0
    finally:
        task.lane.largest_buffer = lane.largest_buffer
