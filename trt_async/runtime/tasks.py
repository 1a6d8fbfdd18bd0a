"""What workers do for the scheduler, other than running batches."""

from contextlib import closing
from typing import cast

from trt_async.errors import Error
from trt_async.execution.instance import Instance
from trt_async.execution.job import as_error
from trt_async.runtime.nvtx import Ranges
from trt_async.runtime.replica import Replica
from trt_async.runtime.served import Served
from trt_async.scheduling.actions import Task, TaskKind
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout

#: These run on the replica's worker, and the other kinds on the lane's.
BESIDE_LANES = (TaskKind.OPEN, TaskKind.COMPILE, TaskKind.CLOSE)


def perform(served: Served, task: Task, ranges: Ranges | None) -> tuple[Error | None, float]:
    """Return its error and, for a capture, the seconds that the graph takes."""
    replica, entry, seconds = served.replica, task.instance, 0.0
    end_range = ranges and ranges.begin(f"{task.kind} {replica.name}", 0)
    try:
        if task.kind is TaskKind.OPEN:
            graphs = cast(dict[Layout, Call], task.graphs)
            served.instances[entry] = replica.open_instance(entry.lane.key, graphs)
            entry.largest_buffer = served.instances[entry].largest_buffer
        elif task.kind is TaskKind.CLOSE:
            replica.close_instance(served.instances.pop(entry))
        elif task.kind is TaskKind.COMPILE:
            replica.compile(task.draft)
        else:
            seconds = _maintain(replica, served.instances[entry], task)
    except BaseException as exception:
        return as_error(exception), 0.0
    finally:
        if end_range:
            end_range()
    return None, seconds


def _maintain(replica: Replica, instance: Instance, task: Task) -> float:
    layout, example = cast(Layout, task.bucket), cast(Call, task.example)
    try:
        match task.kind:
            case TaskKind.SAMPLE:
                task.draft = instance.sample(layout, cast(Call | Layout, task.source or example))
                replica.keep(task.draft)
            case TaskKind.CAPTURE:
                with closing(task.draft):
                    return instance.capture(task.draft)
            case TaskKind.WARM:
                instance.try_out(layout, example, "infer")
            case TaskKind.MEASURE:
                task.shapes.update(instance.output_shapes(layout, example, "infer"))
            case TaskKind.RETIRE:
                if replay := instance.replays.pop(layout, None):  # A shortage may have taken it.
                    replica.keep(replay)
                    replica.discard_soon(replay)
            case _:
                instance.evict()
        return 0.0
    finally:
        task.instance.largest_buffer = instance.largest_buffer
