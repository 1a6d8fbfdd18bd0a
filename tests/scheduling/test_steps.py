"""Steps share buckets by length, wait for each other, and never run twice."""

from math import inf

import pytest

from trt_async.errors import InferenceError
from trt_async.scheduling.actions import Revisit, Run
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import RequestState
from trt_async.scheduling.work import Bucket, Limits, Request, StepGroup


class Holding(Bucket):
    def steps_from(self, length):
        return self.shape - length + 1


class Steps:
    """An engine with two lanes, which have every graph."""

    def __init__(self, seconds=1e-3):
        self.by_length = {
            length: tuple(Holding(rows, length) for rows in (1, 4, 32)) for length in (63, 255)
        }
        self.group, self.scheduler, self.now = StepGroup(self.by_length, 32), Scheduler(), 1.0
        self.engine = self.scheduler.add_engine(1, Limits(2, 16, 32, 1000, 1 << 30))
        (opening,) = self.scheduler.grow(self.engine, None, self.now)
        self.scheduler.task_ended(opening, None, 0, self.now)
        for bucket in self.group.largest_first():
            bucket.seconds = seconds
            for instance in self.engine.instances.open:
                instance.graphs.add(bucket)
        self.actions = []

    def submit(self, length=0, timeout=inf, steps=1):
        self.now += 30e-6
        step = Request(1, self.group, 1, 1, 0, self.now, self.now + timeout, length, steps=steps)
        self.actions += self.scheduler.submit(self.engine, step, self.now)
        return step

    def finish(self, error=None, returning=True):
        """End the oldest batch. Its callers come straight back, as a decoder's do."""
        batch = next(iter(self.engine.running))
        self.scheduler.hand_over(batch)
        answer = self.scheduler.finished(batch, error, 0, self.now)
        self.actions += answer
        for _ in batch.parts if returning else ():
            self.submit()
        if any(isinstance(action, Revisit) for action in self.actions):
            self.actions = [action for action in self.actions if not isinstance(action, Revisit)]
            self.actions += self.scheduler.revisit(self.engine, self.now)

    def batches(self):
        return [action for action in self.actions if isinstance(action, Run)]


@pytest.mark.parametrize(("lengths", "bucket"), [((0, 63), 63), ((5, 64, 2), 255)])
def test_a_batch_takes_the_shortest_bucket_that_holds_its_longest_sequence(lengths, bucket):
    steps = Steps()
    for length in (0, *lengths):
        steps.submit(length)
    steps.finish(returning=False)
    assert steps.batches()[-1].bucket is steps.by_length[bucket][1]


def test_only_a_bucket_with_enough_rows_and_positions_stands_in_for_another():
    steps = Steps()
    (_, short, wide), (_, long, largest) = steps.by_length.values()
    assert steps.group.larger(short) == [long, wide, largest]
    assert steps.group.larger(long) == [largest]


@pytest.mark.parametrize(("seconds", "rows"), [(0.95e-3, 1), (0.5e-3, 4)])
def test_a_larger_bucket_is_taken_only_if_it_is_clearly_faster(seconds, rows):
    steps = Steps()
    steps.by_length[63][1].seconds = seconds
    steps.submit()
    assert steps.batches()[0].bucket.rows == rows


@pytest.mark.parametrize(
    ("seconds", "callers", "size"), [(20e-3, 30, 30), (1e-3, 30, 15), (1e-3, 2, 2)]
)
def test_steps_go_together_unless_the_host_takes_long_enough_to_overlap(seconds, callers, size):
    steps = Steps(seconds)
    for _ in range(callers):
        steps.submit()
    for _ in range(20):
        steps.finish()
    assert [len(batch.parts) for batch in steps.batches()[-4:]] == [size] * 4


def test_a_step_does_not_wait_for_callers_who_do_not_come_back():
    steps = Steps()
    last = [steps.submit() for _ in range(3)][-1]
    steps.finish(returning=False)
    assert last.state is RequestState.STARTED


@pytest.mark.parametrize(("final", "state"), [(False, "started"), (True, "failed")])
def test_a_failed_batch_runs_again_only_if_it_cannot_have_taken_effect(final, state):
    steps = Steps()
    _, *joined = [steps.submit() for _ in range(3)]
    steps.finish(returning=False)
    steps.batches()[-1].final = final
    steps.finish(InferenceError("it failed"), returning=False)
    assert [step.state for step in joined] == [state] * 2


@pytest.mark.parametrize(
    ("seconds", "wanted", "taken"),
    [
        (1e-2, [(0, 200), (9, 200)], 25),
        (0.3, [(0, 200), (9, 200)], 1),
        (1e-3, [(0, 3), (9, 7)], 7),
        (1e-3, [(0, 200), (9, 1)], 1),
        (1e-3, [(0, 200), (60, 200)], 4),
        (1e-3, [(0, 200), (60, 4)], 64),
    ],
    ids=["time", "slow", "all end", "one is stepped", "bucket", "it ends in its bucket"],
)
def test_how_many_steps_a_batch_takes(seconds, wanted, taken):
    steps = Steps(seconds)
    steps.submit()
    for length, most in wanted:
        steps.submit(length, steps=most)
    steps.finish(returning=False)
    assert (len(steps.batches()[-1].parts), steps.batches()[-1].steps) == (2, taken)
