"""What gives way when memory is short, and when it is asked for again."""

import pytest

from tests.scheduling.simulation import make_group
from trt_async.errors import OutOfMemory
from trt_async.scheduling.actions import Task, TaskKind
from trt_async.scheduling.graphs import Backoff
from trt_async.scheduling.instances import WORTH_EVICTING
from trt_async.scheduling.memory import Shortage


def tries(backoff, start, seconds):
    """Ask each second, and be refused whenever asking is allowed."""
    allowed = []
    for second in range(seconds):
        if start + second >= backoff.until:
            allowed.append(second)
            backoff.refused(start + second)
    return allowed


def test_each_refusal_doubles_the_wait():
    assert tries(Backoff(), 0, 100) == [0, 5, 15, 35, 75]


def test_refusals_during_a_wait_do_not_lengthen_it():
    backoff = Backoff()
    for now in range(5):
        backoff.refused(now)
    assert tries(backoff, 0, 20) == [5, 15]


def test_refusals_are_forgiven_an_hour_after_the_last_wait_and_no_sooner():
    early, late = Backoff(), Backoff()
    tries(early, 0, 100)
    tries(late, 0, 100)
    assert tries(early, early.until + 3599, 20) == [0]
    assert tries(late, late.until + 3601, 20) == [0, 5, 15]


def test_a_lane_that_could_not_open_is_tried_again_less_and_less_often(sim):
    audit, group, opened = sim.add_engine(lanes=2), make_group(1), []
    for sim.now in range(100):
        sim.submit(audit, group)
        if audit.revisits:
            sim.revisit(audit)
        for task in sim.tasks():
            opened.append(sim.now - 1)  # The first request needed no second lane.
            sim.end_task(task, OutOfMemory("no memory for a lane"))
    assert opened == [0, 5, 15, 35, 75]


def test_a_request_takes_spare_lanes_and_then_graphs_before_it_fails(sim):
    audit, group = sim.open_engine(lanes=2, graphs=4), make_group(1)
    for instance in audit.instances:
        sim.warm(audit, instance, group, group.buckets[0])
    sim.settle()
    sim.history.clear()
    request = sim.submit(audit, group)
    sim.settle(OutOfMemory("no memory"))
    assert [task.kind for task in sim.seen(Task)] == [TaskKind.CLOSE, TaskKind.EVICT]
    assert isinstance(audit.entries[request].error, OutOfMemory)


@pytest.mark.parametrize("is_new", [False, True])
def test_an_idle_engine_does_not_take_the_room_that_a_request_has_made(sim, is_new):
    short, idle = sim.add_engine(), sim.add_engine(size_class=1)
    for audit in (short, idle):
        audit.instances[0].largest_buffer = 2 * WORTH_EVICTING
    sim.submit(short, make_group(1))
    sim.finish(*sim.batches(), OutOfMemory("no memory"))
    sim.end_task(*idle.tasks.values())
    idle = sim.add_engine(size_class=1) if is_new else idle
    late = sim.submit(idle, make_group(1))
    assert (len(short.running), len(idle.running)) == (1, 0)
    sim.settle()
    assert idle.entries[late].ending == "answered"


def test_a_batch_that_fails_during_anothers_turn_takes_nothing_until_its_own(sim):
    first, second = sim.add_engine(), sim.add_engine(size_class=1)
    for audit in (first, second):
        audit.instances[0].largest_buffer = 2 * WORTH_EVICTING
    earlier, later = (sim.submit(audit, make_group(1)) for audit in (first, second))
    later.shortage = Shortage(second.engine.instances, sim.scheduler.memory.engines)
    later.shortage.retries = 0  # So its next remedy would be the other's buffers.
    for batch in sim.batches():
        sim.finish(batch, OutOfMemory("no memory"))
    assert (len(first.tasks), len(second.tasks)) == (0, 1)
    sim.end_task(*second.tasks.values())
    assert (len(first.running), len(second.running)) == (1, 0)
    sim.settle()
    assert (first.entries[earlier].ending, second.entries[later].ending) == ("answered",) * 2


def test_a_claim_waits_for_spare_lanes_to_close_and_no_lane_opens_until_its_release(sim):
    audit = sim.open_engine(lanes=2)
    claim = sim.claim()
    assert claim not in sim.notified
    sim.settle()
    assert (sim.notified[claim], len(audit.instances)) == (None, 1)
    sim.now += 100
    sim.grow(audit)
    assert not sim.tasks()
    sim.release(claim)
    sim.grow(audit)
    assert [task.kind for task in sim.tasks()] == [TaskKind.OPEN]
