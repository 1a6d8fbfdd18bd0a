"""What the reporter makes of an engine's events, at made-up times."""

from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import astuple

from trt_async.errors import OutOfMemory
from trt_async.events import Delayed, Parts
from trt_async.execution.job import Job, Spent
from trt_async.runtime.reporter import Reporter
from trt_async.scheduling.actions import Resolve, Task, TaskKind
from trt_async.tensors.call import Call


class Engine:
    """It has one lane, and its model usually takes a second."""

    def __init__(self):
        self.events, self.running = [], []
        self.monitor = SimpleNamespace(overdue=inf, freezes=())
        instances, queue = SimpleNamespace(open=[1]), SimpleNamespace(size=1)
        self.schedule = SimpleNamespace(
            id=1,
            recovery=SimpleNamespace(paused=False),
            running={},
            instances=instances,
            queue=queue,
        )
        self.schedule.residence = SimpleNamespace(is_resident=True)
        journal = SimpleNamespace(emit=self.events.append)
        self.reporter = Reporter(journal, self.monitor, self.schedule)

    def run(self, call, start, end, spent, *, ends=True, error=None):
        """The seconds that the call had spent before this execution, if it ends with it."""
        call.started = call.started or start
        layout = SimpleNamespace(seconds=1, given_shapes={})
        job = Job(layout, [(call, 0, 1)], None, started=start, spent=spent)
        resolve = Resolve(SimpleNamespace(started=start), [call] * ends, error, end)
        self.reporter.resolved(resolve, 1, job, self.running, awake=False)
        before = self.events[-1].before_us
        return before and pytest.approx([us / 1e6 for us in astuple(before[0])], abs=1e-3)


def arriving(when):
    return Call(1, None, 1, 0, 0, when, inf, tensors=[], form=None)


def seconds(**parts):
    return list(astuple(Parts(**parts)))


@pytest.mark.parametrize(
    ("spent", "cause"), [(Spent(gpu=5), "loop"), (Spent(compile=4, gpu=1), "compile")]
)
def test_a_freeze_in_the_batch_ahead_counts_once(spent, cause):
    engine = Engine()
    engine.monitor.freezes = ((21, 25),)
    engine.run(arriving(1), 20, 25, spent)
    assert seconds(queue=11, **{cause: 4}) == engine.run(arriving(10), 25, 26, Spent(gpu=1))


@pytest.mark.parametrize(("freeze", "lost"), [((20.05, 23), 2.95), ((21, 24), 0), ((22, 25), 3)])
def test_a_freeze_costs_nothing_while_the_gpu_works_through_it(freeze, lost):
    engine = Engine()
    engine.monitor.freezes = (freeze,)
    engine.run(arriving(1), 20, 25, Spent(gpu=5))
    # The GPU may have done its usual second of work during the freeze.
    assert engine.events[-1].parts_us.loop == pytest.approx(max(lost - 1, 0) * 1e6, abs=2)
    assert seconds(queue=15 - lost, loop=lost) == engine.run(arriving(10), 25, 26, Spent(gpu=1))


def test_a_freeze_before_the_next_batch_counts_once():
    engine = Engine()
    engine.monitor.freezes = ((21, 25),)
    engine.reporter.revisited(20, 25)
    assert seconds(queue=10, loop=5) == engine.run(arriving(10), 25, 26, Spent(gpu=1))


def test_a_requests_own_compilation_is_not_also_blamed_for_its_wait():
    engine, call = Engine(), arriving(10)
    engine.run(call, 20, 25, Spent(compile=4, gpu=1), ends=False)
    assert seconds(queue=10, compile=4, gpu=1) == engine.run(call, 25, 26, Spent(gpu=1))


def test_a_lane_that_is_still_compiling_has_its_share_of_a_wait_for_the_other():
    engine = Engine()
    engine.schedule.instances.open.append(2)
    engine.running.append(SimpleNamespace(compiling=True, started=12))
    assert seconds(queue=6, compile=4) == engine.run(arriving(10), 20, 21, Spent(gpu=1))


@pytest.mark.parametrize("ends", ["before the request", "after the request"])
def test_so_has_a_capture_that_outlasts_the_wait(monkeypatch, ends):
    monkeypatch.setattr("trt_async.runtime.reporter.perf_counter", lambda: 12)
    engine, layout = Engine(), Mock(given_shapes={"x": (3,)})
    engine.schedule.instances.open.append(2)
    engine.reporter.task_began(capture := Task(1, TaskKind.CAPTURE, None, layout))
    engine.schedule.queue.size, engine.schedule.running = 0, {1: "its batch"}
    if ends == "before the request":
        engine.reporter.task_ended(capture, 20.5)
    assert seconds(queue=6, compile=4) == engine.run(arriving(10), 20, 21, Spent(gpu=1))
    engine.schedule.running = {}
    engine.reporter.task_ended(capture, 22)
    assert [event.shapes for event in engine.events if isinstance(event, Delayed)] == [{"x": (3,)}]


def test_no_wait_for_memory_begins_if_the_refused_request_was_cancelled():
    engine = Engine()
    engine.schedule.recovery.paused, engine.schedule.queue.size = True, 0
    engine.run(arriving(1), 1, 2, None, ends=False, error=OutOfMemory("no"))
    assert not engine.reporter.paused
