"""The estimate of a connection's unfinished messages, and the table of connections."""

from hypothesis import given
from hypothesis import strategies as st

from tests.serving.grpc.support import MIB
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.inflow import Inflow
from trt_async.serving.grpc.peers import Peers


@given(st.lists(st.lists(st.integers(0, 64 * MIB), max_size=20), max_size=20))
def test_whole_messages_and_pings_leave_nothing_unfinished(samples):
    inflow, received = Inflow(), 0
    for sizes in samples:
        for size in sizes:
            received += 5 + size + 9 * (1 + size // 16_384)
            inflow.on_message(size)
        inflow.sample(received := received + 17, 0.25)
        assert inflow.unfinished == 0


def test_a_week_of_keepalive_pings_is_no_upload():
    inflow = Inflow()
    for pings in range(7 * 8640):
        inflow.sample(17 * pings, 0.25)
    assert inflow.unfinished == 0


def test_the_pings_from_before_a_stream_opened_are_no_upload():
    inflow, day = Inflow(), 86_400
    inflow.on_call()
    inflow.sample(17 * day // 10, day)
    assert inflow.unfinished == 0


def test_idle_time_does_not_count_against_the_next_message():
    inflow = Inflow()
    for received in [0] * 1000 + [MIB, 2 * MIB]:
        inflow.sample(received, 0.25)
    assert (inflow.unfinished, inflow.stalled) == (2 * MIB, 1)


def test_a_discarded_message_is_forgiven_until_something_newer_arrives():
    inflow = Inflow()
    inflow.on_discard()
    for received in MIB, 2 * MIB, 3 * MIB:
        inflow.sample(received, 0.25)
        assert inflow.unfinished == 0
    inflow.on_call()
    inflow.sample(4 * MIB, 0.25)
    inflow.sample(6 * MIB, 0.25)
    assert inflow.unfinished == 2 * MIB


def test_a_stall_ends_with_the_call_that_stalled():
    inflow = Inflow()
    for _ in range(1000):
        inflow.sample(MIB, 0.25)
    inflow.on_discard()
    inflow.sample(MIB, 0.25)
    assert (inflow.unfinished, inflow.stalled) == (0, 0)


def test_a_trickle_adds_up_and_is_never_taken_for_progress():
    inflow = Inflow()
    for sample in range(1, 101):
        inflow.sample(1000 * sample, 0.25)
    assert (inflow.unfinished, inflow.stalled) == (100_000, 100 - 66)  # 64 KiB took 66.


def test_the_end_of_one_message_does_not_hide_the_start_of_the_next():
    inflow = Inflow()
    inflow.sample(10 * MIB, 0.25)
    inflow.on_message(19 * MIB)
    inflow.sample((19 + 18) * MIB, 0.25)
    assert 17.9 * MIB < inflow.unfinished <= 18 * MIB


def test_closed_connections_are_forgotten():
    peers = Peers(Budget())
    first, *_ = [peers.at(f"ipv4:127.0.0.1:{port}") for port in range(1, 100)]
    assert peers.at(first.address) is first
    peers.sample(0, [])
    assert peers.at(first.address) is not first
