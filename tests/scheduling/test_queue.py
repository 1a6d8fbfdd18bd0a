"""Who goes first, who is refused, and what a long queue costs."""

import sys
from math import inf

import pytest

from tests.scheduling.simulation import make_group
from trt_async.scheduling.actions import Drop, Run
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.work import Limits, Request


def test_the_more_urgent_go_first_and_equals_in_order_of_arrival(sim):
    audit, group = sim.add_engine(), make_group(1)
    requests = [sim.submit(audit, group, priority=priority) for priority in [9, 1, 0, 1, -5, 0]]
    sim.settle()
    assert [requests.index(batch.parts[0][0]) for batch in sim.seen(Run)] == [0, 4, 2, 5, 1, 3]


@pytest.mark.parametrize("bound", [{"max_queue": 3}, {"max_queue_bytes": 30}])
def test_a_full_queue_refuses_its_least_urgent_request_and_not_the_newest(sim, bound):
    audit, group = sim.add_engine(**bound), make_group(1)
    requests = [sim.submit(audit, group, priority=p, nbytes=10) for p in [0, 2, 2, 1, 0, 2]]
    refused = [(requests.index(drop.request), drop.reason) for drop in sim.seen(Drop)]
    assert refused == [(2, "overloaded"), (5, "overloaded")]


def test_one_request_may_pass_the_bound_on_bytes_if_it_waits_alone(sim):
    audit, group = sim.add_engine(max_queue_bytes=10), make_group(1)
    requests = [sim.submit(audit, group, nbytes=nbytes) for nbytes in [1, 50, 1]]
    assert [drop.request for drop in sim.seen(Drop)] == requests[2:]


def test_a_late_request_expires_even_if_its_caller_has_not_said_so(sim):
    audit, group = sim.add_engine(), make_group(1, 8)
    requests = [sim.submit(audit, group, timeout=timeout) for timeout in [1, 1, 5, 1, 5]]
    sim.now = 2
    sim.settle()
    endings = [audit.entries[request].ending for request in requests]
    assert endings == ["answered", "expired", "answered", "expired", "answered"]


def test_a_split_request_under_way_outlasts_its_deadline_and_a_drain(sim):
    audit, group = sim.add_engine(), make_group(1, 8)
    request = sim.submit(audit, group, 20, timeout=1)
    sim.now = 2
    sim.expire(audit, request)
    sim.close(audit, drain=True)
    sim.settle()
    assert [batch.parts[0][1:] for batch in sim.seen(Run)] == [(0, 8), (8, 8), (16, 4)]
    assert audit.entries[request].ending == "answered"


@pytest.mark.parametrize("bound", [{"max_queue": 2}, {"max_queue_bytes": 20}])
@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_exempt_requests_neither_meet_the_bounds_nor_count_towards_them(sim, bound, priority):
    audit, group = sim.add_engine(**bound), make_group(1)
    for _ in range(3):
        sim.submit_all(audit, group, 10, priority=priority, nbytes=10)
        last = sim.submit(audit, group, nbytes=10)
    sim.settle()
    assert [(drop.request, drop.reason) for drop in sim.seen(Drop)] == [(last, "overloaded")]


def test_exempt_requests_that_arrive_together_share_the_first_batch(sim):
    requests = sim.submit_all(sim.add_engine(), make_group(1, 8), 5)
    assert [batch.parts for batch in sim.batches()] == [[(each, 0, 1) for each in requests]]


def steps_to_cancel(count, order):
    """The lines and calls of Python that it takes. Lines are counted so as to see a plain loop."""
    scheduler, steps = Scheduler(), 0
    engine = scheduler.add_engine(0, Limits(1, 0, 8, count, count))
    requests = [Request(i, make_group(1, 8), 1, 1, i, 0.0, inf) for i in range(count + 1)]
    for request in requests:
        scheduler.submit(engine, request, 0.0)
    assert engine.queue.size == count

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        for request in requests[1:][::order]:
            scheduler.cancel(engine, [request], 0.0)
    finally:
        sys.settrace(previous)
    assert not engine.queue.size
    return steps


@pytest.mark.parametrize("order", [1, -1])
def test_cancelling_requests_of_distinct_groups_and_priorities_takes_about_linear_work(order):
    assert steps_to_cancel(4000, order) < 1.5 * 8 * steps_to_cancel(500, order)
