"""Missing evidence never passes, and never fails what was sound."""

import numpy as np
import pytest

import trt_async
from tests import models
from tests.gates.stories import STORIES, healthy, play
from tests.support import gather
from trt_async.gates import judge
from trt_async.testing import Scenario


@pytest.fixture
async def real_events(log, double):
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        plain = await harness.load(double, models.ROWS, lanes=2)
        await gather(*(plain.infer({"x": models.rows(2, seed)}) for seed in range(8)))
        held = await plain.infer({"x": models.rows(2)}, device_outputs=True)
        traced = await harness.load(double, models.ROWS, debug=True, profile=True)
        await traced.trace({"x": np.ones((1, 4), np.float32)})
    del held
    return list(trt_async.read(log))


def verdicts_without(events, count):
    assert judge(events).verdict == "passed"
    cuts = range(len(events) - count + 1)
    return {judge(events[:cut] + events[cut + count :]).verdict for cut in cuts}


@pytest.mark.parametrize("count", [1, 2, 7])
def test_removing_any_events_from_a_passing_log_leaves_it_inconclusive(count):
    assert verdicts_without(play(healthy).events, count) == {"inconclusive"}


async def test_the_same_holds_for_a_log_that_the_harness_wrote(real_events):
    assert verdicts_without(real_events, 1) == {"inconclusive"}


def test_a_run_that_was_killed_at_any_point_is_inconclusive():
    events = play(healthy).events
    assert {judge(events[:end]).verdict for end in range(len(events))} == {"inconclusive"}


def test_a_fault_in_an_unfinished_run_still_fails_it():
    s = Scenario()
    STORIES["ledger/leak"][0](s)
    assert (s.report.ended, s.failed) == (False, {"ledger/leak"})


def test_after_a_gap_a_leak_is_in_doubt_but_a_double_release_is_not():
    with Scenario() as s:
        first, second = s.allocate(8), s.allocate(8)
        with s.gap():
            s.free(first)
        s.free(second)
        s.free(second)
    found = {finding.check: finding.verdict for finding in s.report.findings}
    assert found == {"leak": "inconclusive", "double-release": "failed"}


def test_a_leak_that_was_seen_before_a_gap_stays_failed():
    with Scenario() as s:
        STORIES["ledger/leak"][0](s)
        with s.gap():
            s.sync()
    assert s.failed == {"ledger/leak"}


def test_a_second_copy_of_a_log_changes_nothing():
    events = play(healthy).events
    assert judge(events + events) == judge(events)
