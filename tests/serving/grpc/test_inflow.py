"""The estimate of a connection's unfinished messages, and the table of connections."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trt_async.serving.budget import Budget
from trt_async.serving.grpc.inflow import Inflow
from trt_async.serving.grpc.peers import Peers

MIB = 1 << 20


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 64 * MIB), max_size=20), max_size=20))
def test_whole_messages_and_pings_leave_nothing_unfinished(samples):
    inflow, received = Inflow(), 0
    for sizes in samples:
        for size in sizes:
            received += 5 + size + 9 * (1 + size // 16_384)
            inflow.explain(size)
        inflow.sample(received := received + 17)
        assert inflow.unfinished == 0


def test_a_week_of_keepalive_pings_is_no_upload():
    inflow = Inflow()
    for pings in range(7 * 8640):
        inflow.sample(17 * pings)
    assert inflow.unfinished == 0


def test_a_trickle_adds_up_and_is_never_taken_for_progress():
    inflow = Inflow()
    for sample in range(1, 101):
        inflow.sample(1000 * sample)
    assert (inflow.unfinished, inflow.quiet) == (100_000, 100)


def test_the_end_of_one_message_does_not_hide_the_start_of_the_next():
    inflow = Inflow()
    inflow.sample(10 * MIB)
    inflow.explain(19 * MIB)
    inflow.sample((19 + 18) * MIB)
    assert 17.9 * MIB < inflow.unfinished <= 18 * MIB


def test_closed_connections_are_forgotten():
    peers = Peers(Budget())
    first, *_ = [peers.at(f"ipv4:127.0.0.1:{port}") for port in range(1, 100)]
    assert peers.at(first.address) is first
    peers.sample(0, [])
    assert peers.at(first.address) is not first
