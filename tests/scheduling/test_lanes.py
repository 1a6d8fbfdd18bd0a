"""How engines share lanes."""

import pytest

from tests.scheduling.simulation import make_group
from trt_async.errors import OutOfMemory
from trt_async.scheduling.actions import Run, Task, TaskKind


def order_of_engines(sim):
    sim.settle()
    return [batch.engine for batch in sim.seen(Run)]


def places(audit):
    return [instance.lane.key[1] for instance in audit.instances]


def kinds(audit):
    return [task.kind for task in audit.tasks.values()]


def start_compiling(sim, audit):
    group = make_group(1)
    sim.warm(audit, audit.instances[0], group, *group.buckets)
    sim.end_task(*audit.tasks.values())
    assert kinds(audit) == [TaskKind.COMPILE]


@pytest.mark.parametrize(("size_class", "at_once"), [(0, 1), (1, 2)])
def test_only_engines_of_one_size_class_wait_for_each_other(sim, size_class, at_once):
    for audit in (sim.add_engine(), sim.add_engine(size_class=size_class)):
        sim.submit(audit, make_group(1))
    assert len(sim.batches()) == at_once


def test_a_freed_lane_goes_to_the_most_urgent_engine(sim):
    for priority in (0, 2, -1, 1):
        sim.submit(sim.add_engine(), make_group(1), priority=priority)
    assert order_of_engines(sim) == [0, 2, 3, 1]


def test_equals_take_turns_however_long_their_queues_are(sim):
    for count in (200, 3, 3):
        sim.submit_all(sim.add_engine(), make_group(1), count)
    assert order_of_engines(sim)[:11] == [0, 1, 2] * 3 + [0, 0]


def test_an_urgent_request_that_is_late_wins_no_lane_for_those_behind_it(sim):
    first, second, group = sim.add_engine(), sim.add_engine(), make_group(1)
    for priority, timeout in [(0, 9), (-1, 1), (5, 9)]:
        sim.submit(first, group, priority=priority, timeout=timeout)
    sim.submit(second, group)
    sim.now += 2
    assert order_of_engines(sim) == [0, 1, 0]


def test_one_urgent_request_wins_one_lane(sim):
    wide, narrow = sim.open_engine(lanes=2, graphs=2), sim.add_engine()
    large, small = make_group(1, 8, seconds=[1, 8]), make_group(1, 8)
    for instance, group in zip(wide.instances, [large, small], strict=True):
        sim.warm(wide, instance, group, group.buckets[0])
    sim.settle()
    # The first fills the GPU, so the others wait although the second lane is idle.
    for group, priority in [(large, -1), (small, -1), (large, 5)]:
        sim.submit(wide, group, priority=priority)
    sim.submit(narrow, make_group(1))
    sim.finish(*sim.batches())
    assert [batch.parts[0][0].priority for batch in sim.batches()] == [-1, 0]


def test_an_engine_that_paused_for_memory_does_not_jump_the_queue(sim):
    short, urgent, group = sim.add_engine(graphs=1), sim.add_engine(), make_group(1)
    sim.get_ready(short, group)
    sim.submit(short, group)
    sim.submit(urgent, group, priority=-1)
    sim.finish(*sim.batches(), OutOfMemory("no memory"))
    assert (short.engine.recovery.paused, kinds(short)) == (True, [TaskKind.EVICT])
    assert order_of_engines(sim) == [0, 1, 0]


def test_a_lone_caller_gets_another_lane_if_another_engine_has_its_first(sim):
    first, second = sim.add_engine(), sim.add_engine(lanes=2)
    for audit in (first, second):
        sim.submit(audit, make_group(1))
    sim.end_task(*sim.tasks())
    assert [batch.instance.lane.key for batch in sim.batches()] == [(0, 0), (0, 1)]


@pytest.mark.parametrize("decided_first", [True, False])
def test_an_opening_holds_no_lane_while_its_engine_compiles(sim, decided_first):
    other, audit = sim.open_engine(lanes=2), sim.add_engine(lanes=2, graphs=1)
    sim.submit(other, group := make_group(1))
    if decided_first:
        sim.grow(audit)  # This waits behind the other's batch.
    start_compiling(sim, audit)
    sim.grow(audit)
    sim.finish(*sim.batches())
    sim.submit_all(other, group, 2)
    assert len(other.running) == 2
    sim.settle()
    assert places(audit) == [0, 1]


def test_a_closing_instance_holds_no_lane_while_its_engine_compiles(sim):
    audit = sim.open_engine(lanes=2, graphs=1)
    audit.instances[1].largest_buffer = 1
    start_compiling(sim, audit)
    claim = sim.claim()
    sim.submit(other := sim.add_engine(), make_group(1))
    assert other.running
    sim.settle()
    assert (sim.notified[claim], places(audit)) == (None, [1])


def test_a_shortage_cancels_an_opening_that_has_not_begun(sim):
    other, audit = sim.open_engine(lanes=2), sim.add_engine(lanes=2)
    sim.submit(other, make_group(1))
    sim.grow(audit)
    sim.history.clear()
    sim.claim()
    sim.settle()
    assert [task.kind for task in sim.seen(Task)] == [TaskKind.CLOSE]


def test_in_a_shortage_engines_keep_the_same_lane_so_that_the_others_are_freed(sim):
    engines = [sim.open_engine(lanes=3) for _ in range(3)]
    for place, audit in enumerate(engines):
        audit.instances[2 - place].largest_buffer = 1
    sim.claim()
    sim.settle()
    assert [places(audit) for audit in engines] == [[2]] * 3


def test_a_claim_that_cancels_the_last_opening_ends_another_engines_pause(sim):
    busy, group = sim.open_engine(lanes=2, size_class=1), make_group(1)
    busy.instances[1].largest_buffer = 1
    sim.release(sim.claim())
    sim.get_ready(short := sim.add_engine(graphs=1), group)
    for audit in (busy, short):
        sim.submit(audit, group)
    sim.finish(*short.running.values(), OutOfMemory("no memory"))
    sim.grow(sim.add_engine(lanes=2, size_class=1))  # This waits behind the busy one's batch.
    sim.end_task(*short.tasks.values())
    assert short.engine.recovery.paused
    sim.claim()
    assert short.running
