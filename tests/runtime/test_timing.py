"""The arithmetic that splits time, on made-up readings."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from trt_async.events import Parts
from trt_async.events.latency import fitted
from trt_async.execution.job import Job, Spent
from trt_async.execution.timer import ReplayTimer, split_job
from trt_async.runtime.delays import Cause, Delay, split_wait, split_waits, with_freeze

seconds = st.floats(0, 10)
any_parts = st.builds(Parts, *[st.integers(0, 10**7)] * 6)


class Replays:
    """Copies take 1 ms each way and the model 5, on a GPU whose clock is far from the host's."""

    def __init__(self, drift=0.0):
        self.timer, self.now, self.drift = ReplayTimer(), 100.0, drift

    def run(self, waits=0.0, unnoticed=0.0, copies_in=(), heavy=False):
        """The seconds that are the GPU's, the copies' and the loop's."""
        now = self.now = self.now + 1
        times = [now + waits + offset for offset in (0, 1e-3, 6e-3, 7e-3)]
        job = Job(None, [], None, began=now, launching=now, launched=now, copies_in=copies_in)
        job.seen, job.heavy = times[-1] + unnoticed, heavy
        self.timer.charge(job, [int((5e6 + time * (1 + self.drift)) * 1e9) for time in times])
        parts = split_job(job, job.seen, int((job.seen - now) * 1e6))
        return parts.gpu / 1e6, parts.copy / 1e6, parts.loop / 1e6


@pytest.mark.parametrize("drift", [0, 1e-4, -1e-4])
def test_a_late_start_and_a_late_look_are_told_apart_as_the_clocks_drift(drift):
    replays = Replays(drift)
    for _ in range(10_000):
        usual = replays.run()
    assert usual == pytest.approx((5e-3, 2e-3, 0), abs=1e-5)
    assert replays.run(waits=0.4) == pytest.approx((0.405, 2e-3, 0), abs=3e-3)
    assert replays.run(waits=0.4, copies_in=[...]) == pytest.approx((5e-3, 0.402, 0), abs=3e-3)
    in_turn = replays.run(waits=0.4, copies_in=[...], heavy=True)
    assert in_turn == pytest.approx((0.010, 0.397, 0), abs=2e-3)
    assert replays.run(waits=0.4, heavy=True) == pytest.approx((0.405, 2e-3, 0), abs=3e-3)
    assert replays.run(unnoticed=0.4) == pytest.approx((5e-3, 2e-3, 0.4), abs=3e-3)


@given(
    st.integers(0, 10**7), st.tuples(*[seconds] * 5), st.integers(0, 10**7), st.integers(0, 9999)
)
def test_an_executions_parts_always_add_up(total, measured, frozen, usual):
    *spent, collecting = measured
    parts = split_job(Job(None, [], None, spent=Spent(*spent), seen=1), 1 + collecting, total)
    for each in (parts, with_freeze(parts, frozen, usual)):
        assert (sum(astuple(each)), min(astuple(each)) >= 0) == (total, True)


@given(
    seconds,
    st.lists(
        st.builds(
            Delay,
            st.sampled_from(["compile", "memory", "loop"]),
            seconds,
            st.floats(10, 20),
            st.floats(0, 1),
        )
    ),
    any_parts,
)
def test_a_waits_parts_always_add_up(end, delays, own):
    total = int(end * 1e6)
    parts = astuple(split_wait(0, end, delays, fitted(own, total)))
    assert (sum(parts), min(parts) >= 0) == (total, True)


@given(
    st.lists(seconds, min_size=1),
    st.lists(st.tuples(st.sampled_from(get_args(Cause)), seconds, seconds, st.floats(0, 1))),
)
def test_a_batchs_waits_are_split_as_each_would_be_alone(arrivals, drawn):
    delays = [Delay(cause, start, start + length, share) for cause, start, length, share in drawn]
    for arrived, parts in zip(arrivals, split_waits(arrivals, 12, delays), strict=True):
        alone = astuple(split_wait(arrived, 12, delays, None))
        assert (astuple(parts), sum(astuple(parts))) == (pytest.approx(alone, abs=3), sum(alone))


def test_one_lane_of_four_takes_a_quarter_of_the_blame_for_the_overlap():
    delays = [Delay("compile", 0, 3, 0.25), Delay("memory", 8, 9, 1)]
    assert split_wait(1, 5, delays, None) == Parts(queue=3_500_000, compile=500_000)
