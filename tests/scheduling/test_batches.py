"""Which rows share a batch, and when it starts."""

from math import ceil

import pytest

from tests.scheduling.audit import rows_of
from tests.scheduling.simulation import make_group
from trt_async.errors import InferenceError
from trt_async.scheduling import starts
from trt_async.scheduling.actions import Run

ROOM = ceil(starts.DEMAND / starts.UNMEASURED)  # For batches that have not been timed.


def members(batch):
    return [request for request, _, _ in batch.parts]


def trickle(sim, audit, group, count):
    """Submit requests so far apart that each could have a batch to itself."""
    for _ in range(count):
        sim.submit(audit, group)
        if audit.revisits:
            sim.revisit(audit)


def fill_the_gpu(sim, audit, group):
    trickle(sim, audit, group, ROOM)
    assert len(audit.running) == ROOM


def test_a_lone_request_starts_at_once(sim):
    request = sim.submit(sim.add_engine(), make_group(1, 8))
    assert [members(batch) for batch in sim.history] == [[request]]


def test_a_burst_that_arrives_together_shares_a_batch(sim):
    audit, group = sim.open_engine(lanes=4), make_group(1, 8, seconds=[1, 1])
    burst = [sim.submit(audit, group) for _ in range(6)]
    sim.revisit(audit)
    # Nothing said that more were coming when the first arrived.
    assert [members(batch) for batch in sim.batches()] == [burst[:1], burst[1:]]


@pytest.mark.parametrize(("seconds", "sizes"), [([1, 1.1], [5]), ([1, 2], [4, 1])])
def test_a_batch_is_padded_only_if_that_is_measured_to_be_faster(sim, seconds, sizes):
    audit, group = sim.add_engine(), make_group(4, 8)
    for rows, measured in zip([4, 8], seconds, strict=True):
        sim.submit(audit, group, rows)
        sim.finish(*sim.batches(), seconds=measured)
    sim.history.clear()
    trickle(sim, audit, group, 6)
    sim.settle()
    assert [rows_of(batch) for batch in sim.seen(Run)] == [1, *sizes]


@pytest.mark.parametrize(("full_takes", "share"), [(8, 1), (2, 1 / 4)])
def test_more_small_batches_run_at_once_if_each_uses_less_of_the_gpu(sim, full_takes, share):
    expected = ceil(starts.DEMAND / share)
    audit, group = sim.open_engine(lanes=expected + 3), make_group(1, 8)
    for rows, seconds in [(1, 1), (8, full_takes)]:
        sim.submit(audit, group, rows)
        sim.finish(*sim.batches(), seconds=seconds)
    trickle(sim, audit, group, expected + 3)
    assert len(audit.running) == expected


def test_a_batch_that_shared_the_gpu_does_not_raise_the_measured_time(sim):
    audit, group = sim.open_engine(lanes=2), make_group(1, seconds=[1])
    trickle(sim, audit, group, 2)
    for batch in sim.batches():
        sim.finish(batch, seconds=5)
    assert group.buckets[0].seconds == 1
    sim.submit(audit, group)
    sim.finish(*sim.batches(), seconds=5)
    assert 1 < group.buckets[0].seconds < 2


@pytest.mark.parametrize(
    ("milliseconds", "heavy"),
    [
        ([0.7, 1.2, 2], True),
        ([0.7, 0, 2], True),
        ([0.7, 1.6, 2], False),  # Mostly latency.
        ([0, 0, 2], False),
        ([0.07, 0.12, 0.2], False),
    ],
)
def test_a_batch_beside_others_is_heavy_if_its_time_goes_with_its_rows(sim, milliseconds, heavy):
    audit = sim.open_engine(lanes=3)
    group = make_group(1, 4, 8, seconds=[each / 1000 for each in milliseconds])
    for priority in (0, 0, -1):
        sim.submit(audit, group, 8, priority=priority)
    assert [batch.heavy for batch in sim.batches()] == [False, heavy, False]


@pytest.mark.parametrize(("on_host", "heavy"), [(24, True), (40, False)])
def test_a_batch_that_is_bound_by_the_host_is_not_heavy(sim, on_host, heavy):
    audit, group = sim.open_engine(lanes=2), make_group(1, 8, seconds=[1, 8])
    group.buckets[1].host_seconds = on_host
    for _ in range(2):
        sim.submit(audit, group, 8)
    assert [batch.heavy for batch in sim.batches()] == [False, heavy]


def test_a_heavy_batch_does_not_wait_on_the_gpu_while_a_less_urgent_one_runs(sim):
    audit, group = sim.open_engine(lanes=3), make_group(1, 8, seconds=[1, 8])
    for priority in (1, 0, 0):
        sim.submit(audit, group, 8, priority=priority)
    assert [batch.urgent for batch in sim.batches()] == [False, True, False]
    assert not any(batch.heavy for batch in sim.batches())


def test_a_batch_is_urgent_beside_another_engines_whatever_its_own_is_running(sim):
    first, second, group = sim.open_engine(lanes=3), sim.open_engine(lanes=3), make_group(1)
    for audit, priority in ((first, 1), (second, 0), (second, 0)):
        sim.submit(audit, group, priority=priority)
    assert [batch.urgent for batch in sim.batches()] == [False, True, True]


def test_an_express_batch_does_not_wait_on_the_gpu(sim):
    audit, group = sim.open_engine(lanes=2), make_group(1, 4, 8, seconds=[1, 4, 8])
    sim.submit(audit, group, 8)
    for rows, priority in ((4, 0), (4, 1)):
        sim.submit(audit, group, rows, priority=priority)
    assert [(each.express, each.heavy) for each in sim.batches()] == [(False, False), (True, False)]


def test_a_batch_of_steps_is_never_heavy(sim):
    audit, group = sim.open_engine(lanes=2), make_group(1, 8, seconds=[1, 8])
    group.has_state = True
    for _ in range(2):
        sim.submit(audit, group, 8)
    assert [batch.heavy for batch in sim.batches()] == [False, False]


def test_a_wait_for_a_turn_on_the_gpu_does_not_make_a_batch_seem_light(sim):
    audit, group = sim.open_engine(lanes=6), make_group(2, 8, seconds=[1, 3])
    for _ in range(20):
        sim.submit_all(audit, group, 2)
        (batch,) = sim.batches()
        sim.now, batch.waited = sim.now + 4, 3
        sim.finish(batch, seconds=1)
    for _ in range(4):
        sim.submit_all(audit, group, 2)
    assert len(sim.batches()) == 2  # Each needs three quarters of the GPU.


def test_a_full_batch_behind_a_partial_one_does_not_wait(sim):
    audit = sim.open_engine(lanes=ROOM + 2)
    short, long = make_group(1, 8), make_group(1, 8)
    fill_the_gpu(sim, audit, short)
    partial = sim.submit(audit, short)
    assert not audit.revisits
    full = [sim.submit(audit, long) for _ in range(8)]
    sim.revisit(audit)
    assert [members(batch) for batch in sim.batches()[-2:]] == [[partial], full]


def test_an_urgent_request_does_not_wait_for_the_gpu_to_have_room(sim):
    audit, group = sim.open_engine(lanes=ROOM + 1), make_group(1, 8)
    fill_the_gpu(sim, audit, group)
    urgent = sim.submit(audit, group, priority=-1)
    sim.revisit(audit)
    assert members(sim.batches()[-1]) == [urgent]


def test_each_urgent_request_gets_an_express_batch_between_the_parts_of_a_split_one(sim):
    audit, group = sim.add_engine(), make_group(1, 2, 4, 8)
    bulk = sim.submit(audit, group, 24, priority=1)
    for _ in range(3):
        urgent = sim.submit(audit, group)
        sim.finish(*sim.batches())
        (batch,) = sim.batches()
        assert (members(batch), batch.express) == ([urgent], True)
    sim.finish(batch)
    assert sim.batches()[0].parts == [(bulk, 8, 8)]


def test_an_express_batch_takes_less_urgent_rows_in_place_of_padding(sim):
    audit, group = sim.add_engine(), make_group(4, 8)
    bulk = sim.submit(audit, group, 24, priority=1)
    urgent = sim.submit(audit, group, 3)
    sim.finish(*sim.batches())
    assert sim.batches()[0].parts == [(urgent, 0, 3), (bulk, 8, 1)]


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_many_distinct_priorities_still_fill_batches(sim, lanes):
    audit, group = sim.open_engine(lanes=lanes), make_group(1, 2, 4, 8)
    for priority in range(200):
        sim.submit(audit, group, priority=priority)
    sim.settle()
    sizes = [rows_of(batch) for batch in sim.seen(Run)]
    assert 8 * sizes.count(8) >= 150


def test_the_requests_of_a_failed_batch_run_alone_and_only_the_guilty_one_fails(sim):
    audit, group = sim.add_engine(), make_group(1, 8)
    sim.submit(audit, group)
    guilty, innocent = sim.submit(audit, group), sim.submit(audit, group)
    sim.finish(*sim.batches())
    for expected in [[guilty, innocent], [guilty]]:
        assert members(*sim.batches()) == expected
        sim.finish(*sim.batches(), InferenceError("a bad input"))
    sim.settle()
    assert [audit.entries[each].ending for each in (guilty, innocent)] == ["failed", "answered"]
