"""How engines end when the GPU fails, or when a report comes late."""

from tests.scheduling.simulation import make_group
from trt_async.errors import DeviceFault, InferenceError
from trt_async.scheduling.actions import TaskKind, TearDown


def test_a_fault_ends_a_drain_and_is_the_cause_of_every_later_error(sim):
    first, second, group = sim.add_engine(), sim.add_engine(size_class=1), make_group(1)
    sim.submit(first, group)
    running, waiting = sim.submit(second, group), sim.submit(second, group)
    sim.close(second, drain=True)
    sim.finish(*first.running.values(), DeviceFault("an illegal address"))
    sim.settle(InferenceError("a consequence"))
    assert sim.seen(TearDown) == [TearDown(second.engine.id)]
    later = sim.submit(first, group)
    errors = [second.entries[running], second.entries[waiting], first.entries[later]]
    assert {repr(entry.error) for entry in errors} == {"DeviceFault('an illegal address')"}


def test_an_engine_that_finishes_loading_after_a_fault_has_failed_too(sim):
    sim.fail(DeviceFault("an illegal address"))
    audit = sim.add_engine()
    assert isinstance(audit.entries[sim.submit(audit, make_group(1))].error, DeviceFault)


def test_a_teardown_waits_for_the_engines_own_batches_and_for_no_others(sim):
    first, second, group = sim.add_engine(), sim.add_engine(), make_group(1)
    for audit in (first, second):
        sim.submit(audit, group)
        sim.close(audit, drain=False)
    assert sim.seen(TearDown) == [TearDown(1)]
    sim.finish(*sim.batches())
    assert sim.seen(TearDown) == [TearDown(1), TearDown(0)]


def test_an_interrupted_engine_gives_up_its_lane_and_its_late_report_is_ignored(sim):
    first, second, group = sim.add_engine(), sim.add_engine(), make_group(1)
    sim.submit(first, group)
    sim.submit(second, group)
    sim.hand_over(batch := sim.batches()[0])
    sim.interrupt(first)
    assert second.running
    assert sim.scheduler.finished(batch, None, 1.0, 0.0) == []


def test_a_close_cancels_the_engines_tasks_on_a_shared_lane_and_leaves_the_others(sim):
    busy, leaving, staying = (sim.add_engine() for _ in range(3))
    sim.submit(busy, group := make_group(1))
    cancelled, _ = (sim.warm(a, *a.instances, group, *group.buckets) for a in (leaving, staying))
    sim.close(leaving, drain=False)
    assert sim.notified[cancelled] is not None
    sim.finish(*sim.batches())
    assert [(task.engine, task.kind) for task in sim.tasks()] == [(2, TaskKind.WARM)]
