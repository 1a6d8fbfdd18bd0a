"""How engines end when the GPU fails, or when a report comes late."""

from tests.scheduling.simulation import make_group
from trt_async.errors import Closed, DeviceFault, InferenceError
from trt_async.scheduling.actions import TearDown


def test_a_fault_ends_a_drain_and_is_the_cause_of_every_later_error(sim):
    first, second, group = sim.add_engine(), sim.add_engine(), make_group(1)
    sim.submit(first, group)
    running, waiting = sim.submit(second, group), sim.submit(second, group)
    sim.close(second, drain=True)
    sim.finish(*first.running.values(), DeviceFault("an illegal address"))
    assert sim.seen(TearDown) == [TearDown(second.engine.id)]
    sim.settle(InferenceError("a consequence"))
    later = sim.submit(first, group)
    errors = [second.entries[running], second.entries[waiting], first.entries[later]]
    assert {repr(entry.error) for entry in errors} == {"DeviceFault('an illegal address')"}


def test_a_batch_that_is_reported_after_its_engine_has_closed_is_ignored(sim):
    audit, scheduler = sim.add_engine(), sim.scheduler
    request = sim.submit(audit, make_group(1))
    (batch,) = sim.batches()
    sim.cancel(audit, request)
    assert scheduler.close(audit.engine, Closed("closed"), False, 0.0) == [TearDown(0)]
    assert scheduler.closed(audit.engine, 0.0) == []
    assert scheduler.finished(batch, None, 1.0, 0.0) == []
    sim.engines.clear()  # It was closed behind the audit's back.
