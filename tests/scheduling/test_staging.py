"""A busy lane copies in its next large batch while the present one computes."""

import pytest

from tests.scheduling.simulation import make_group
from trt_async.scheduling.actions import Run, Stage


def busy_lane(sim, *, large=True, waiting=8):
    audit, group = sim.add_engine(graphs=4), make_group(1, 8, large=large)
    sim.warm(audit, audit.lanes[0], group, group.buckets[-1])
    sim.settle()
    sim.submit(audit, group, 8)
    request = sim.submit(audit, group, waiting)
    return audit, group, request


def test_a_staged_batch_is_the_next_to_run(sim):
    audit, group, request = busy_lane(sim)
    sim.submit(audit, group, 8)
    (stage,) = sim.seen(Stage)
    assert stage.batch.parts == [(request, 0, 8)]
    sim.finish(*sim.batches())
    assert sim.batches() == [stage.batch]


@pytest.mark.parametrize("options", [{"large": False}, {"waiting": 7}])
def test_only_a_large_and_full_batch_is_staged(sim, options):
    busy_lane(sim, **options)
    assert not sim.seen(Stage)


def test_an_urgent_request_overtakes_a_staged_batch_which_then_runs(sim):
    audit, group, _ = busy_lane(sim)
    urgent = sim.submit(audit, group, priority=-1)
    sim.settle()
    _, second, third = sim.seen(Run)
    assert second.parts == [(urgent, 0, 1)]
    assert third is sim.seen(Stage)[0].batch


def test_an_urgent_request_that_is_late_does_not_overtake(sim):
    audit, group, _ = busy_lane(sim)
    urgent = sim.submit(audit, group, priority=-1, timeout=1)
    sim.now += 2
    sim.finish(*sim.batches())
    assert audit.entries[urgent].ending == "expired"
    assert sim.batches() == [sim.seen(Stage)[0].batch]


@pytest.mark.parametrize(("drain", "ending"), [(True, "answered"), (False, "failed")])
def test_a_staged_batch_survives_a_drain_but_not_an_abort(sim, drain, ending):
    audit, _, request = busy_lane(sim)
    sim.close(audit, drain=drain)
    sim.settle()
    assert audit.entries[request].ending == ending


@pytest.mark.parametrize("told", [True, False])
def test_a_staged_request_can_expire_and_then_never_runs(sim, told):
    audit, group = sim.add_engine(graphs=4), make_group(1, 8, large=True)
    sim.warm(audit, audit.lanes[0], group, group.buckets[-1])
    sim.settle()
    sim.submit(audit, group, 8)
    late, patient = sim.submit(audit, group, 4, timeout=1), sim.submit(audit, group, 4)
    sim.now += 2
    if told:
        sim.expire(audit, late)
    sim.settle()
    assert (audit.entries[late].ending, audit.entries[patient].ending) == ("expired", "answered")
    assert sim.seen(Run)[-1].parts == [(patient, 0, 4)]


def test_a_batch_that_fills_after_the_start_is_staged_then(sim):
    audit, group, _ = busy_lane(sim, waiting=7)
    sim.submit(audit, group, 1)
    (stage,) = sim.seen(Stage)
    assert [rows for _, _, rows in stage.batch.parts] == [7, 1]
