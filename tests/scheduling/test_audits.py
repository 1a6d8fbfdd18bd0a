"""Which batches are audited."""

from itertools import count
from math import inf

import pytest

from tests.scheduling.simulation import make_group
from trt_async.errors import InferenceError
from trt_async.scheduling import audits
from trt_async.scheduling.actions import Audit, Run, RunUnpadded
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.work import Limits, Request

BATCH = 1e-3  # Seconds.


class Driver:
    """One engine with one lane, whose audits take a set time."""

    def __init__(self):
        self.scheduler, self.now, self.numbers = Scheduler(), 0.0, count(1)
        self.engine = self.scheduler.add_engine(1, Limits(1, 0, 4, 100, 1 << 30, audit=True))

    def submit(self, group, rows=3, **more):
        request = Request(next(self.numbers), group, rows, 1, 0, self.now, inf, **more)
        return self.scheduler.submit(self.engine, request, self.now)

    def end(self, batch, error=None):
        self.scheduler.hand_over(batch)
        self.now += BATCH
        return self.scheduler.finished(batch, error, BATCH, self.now)

    def run(self, group, audit_takes=10 * BATCH):
        """Return whether the batch was audited."""
        (action,) = self.submit(group)
        if audited := type(action) is Audit:
            self.now += audit_takes
            (action,) = self.scheduler.audited(action.batch, None, self.now)
        self.end(action)
        return audited


def test_the_first_few_are_audited_and_then_ever_fewer():
    driver, group = Driver(), make_group(4)
    audited = [number for number in range(1, 2400) if driver.run(group, 9.9995 * BATCH)]
    assert audited == [1, 2, 3, 7, 23, 87, 343, 1343, 2343]


@pytest.mark.parametrize("cost", [2, 30])
def test_once_warm_audits_take_a_hundredth_of_the_time(cost):
    driver, group = Driver(), make_group(4)
    audited = [driver.run(group, cost * BATCH) for _ in range(2000 + 500 * cost)]
    assert 0.008 <= sum(audited[2000:]) * cost / len(audited[2000:]) <= 0.01


def test_on_a_warm_engine_a_new_bucket_has_only_its_first_few_beyond_that():
    driver, usual, new = Driver(), make_group(4), make_group(4)
    for _ in range(audits.WARM):
        driver.run(usual)
    assert [number for number in range(1, 900) if driver.run(new)] == [1, 2, 3]


def test_each_bucket_has_its_own_first_few_however_many_came_before():
    driver = Driver()
    for group in [make_group(4) for _ in range(audits.WARM)]:
        assert [driver.run(group) for _ in range(4)] == [True, True, True, False]


def test_an_audit_that_is_cut_short_is_owed_by_the_next_batch():
    driver, group = Driver(), make_group(4)
    for _ in range(6):
        driver.run(group)
    (audit,) = driver.submit(group)
    driver.scheduler.finished(audit.batch, InferenceError("bad"), 0, driver.now)
    assert driver.run(group)


def test_after_a_mismatch_a_bundle_runs_one_request_at_a_time():
    driver, group, exact = Driver(), make_group(4), make_group(1).buckets[0]
    (audit,) = driver.submit(group, count=3)
    decided = driver.scheduler.audited(audit.batch, lambda request, rows: exact, driver.now)
    driver.submit(group, 2, count=2)
    batches = []
    while runs := [action for action in decided if type(action) in (Run, Audit, RunUnpadded)]:
        batches.append(batch := runs[0].batch)
        decided = driver.end(batch)
    assert [(len(b.parts), b.parts[0][0].count, b.bucket) for b in batches] == [(1, 1, exact)] * 5
    assert driver.engine.counts.answered == 5
    assert not driver.engine.has_room(2, 2)


def test_after_a_mismatch_a_request_that_waits_can_still_expire():
    driver, group, exact = Driver(), make_group(4), make_group(1).buckets[0]
    (audit,) = driver.submit(group, 1)
    (run,) = driver.scheduler.audited(audit.batch, lambda request, rows: exact, driver.now)
    for _ in range(3):
        driver.submit(group, 1)
    driver.end(run.batch)
    assert [request.state for request in driver.engine.queue.order] == ["queued"] * 2
