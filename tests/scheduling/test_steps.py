"""Steps share buckets by length, wait for each other, and never run twice."""

from math import inf

import pytest

from trt_async.errors import Closed, InferenceError
from trt_async.scheduling.actions import Revisit, Run
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import RequestState
from trt_async.scheduling.steps import TURN
from trt_async.scheduling.work import Bucket, Limits, Request, StepGroup


class Holding(Bucket):
    def steps_from(self, length):
        return self.shape - length + 1


class Steps:
    """An engine whose lanes have every graph."""

    def __init__(self, seconds=1e-3, lanes=2):
        self.by_length = {
            length: tuple(Holding(rows, length) for rows in (1, 4, 32)) for length in (63, 255)
        }
        self.group, self.scheduler, self.now = StepGroup(self.by_length, 32), Scheduler(), 1.0
        self.engine = self.scheduler.add_engine(1, Limits(lanes, 16, 32, 1000, 1 << 30))
        self.prompts = StepGroup({63: (Holding(1, 63), Holding(32, 63))}, 32)
        for _ in range(lanes - 1):
            (opening,) = self.scheduler.grow(self.engine, None, self.now)
            self.scheduler.task_ended(opening, None, 0, self.now)
        for bucket in (*self.group.largest_first(), *self.prompts.buckets):
            bucket.seconds = seconds
            for instance in self.engine.instances.open:
                instance.graphs.add(bucket)
        self.actions = []

    def request(self, length=0, timeout=inf, steps=1, group=None, priority=0):
        times = self.now, self.now + timeout
        return Request(1, group or self.group, 1, 1, priority, *times, length, steps=steps)

    def generate(self, count):
        """Return a running batch of so many sequences that generate."""
        steps = [self.request(steps=50) for _ in range(count)]
        self.actions += self.scheduler.submit_all(self.engine, steps, self.now)
        return self.batches()[-1]

    def may_go_on(self, batch, after=0.0):
        return self.scheduler.may_go_on(batch, self.now + after)

    def submit(self, *arguments, **options):
        self.now += 30e-6
        step = self.request(*arguments, **options)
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


def test_a_batch_generates_until_another_sequence_wants_to_join():
    steps = Steps()
    batch = steps.generate(3)
    assert steps.may_go_on(batch, after=10 * TURN)
    newcomer = steps.submit(steps=50)
    assert (newcomer.state, steps.may_go_on(batch)) == (RequestState.QUEUED, False)


def test_the_requests_that_follow_go_at_once_with_whoever_waits():
    steps = Steps()
    finished, cancelled, going_on = [part[0] for part in steps.generate(3).parts]
    cancelled.following = steps.request(steps=40)
    going_on.following = steps.request(steps=40, timeout=2)
    newcomer = steps.submit(steps=50)
    steps.scheduler.cancel(steps.engine, [cancelled], steps.now)
    steps.now += 60
    batch = steps.batches()[-1]
    steps.scheduler.hand_over(batch)
    *_, following = steps.scheduler.finished(batch, None, 0, steps.now)
    assert [part[0] for part in following.parts] == [newcomer, going_on.following]
    assert going_on.following.deadline == pytest.approx(steps.now + 2)
    assert (finished.state, cancelled.following.state) == ("answered", RequestState.NEW)


def test_a_drain_ends_a_batch_that_generates_and_refuses_what_follows():
    steps = Steps()
    batch = steps.generate(1)
    following = batch.parts[0][0].following = steps.request(steps=40)
    steps.scheduler.close(steps.engine, Closed(), True, steps.now)
    assert not steps.may_go_on(batch)
    steps.finish(returning=False)
    assert (following.state, steps.engine.running) == ("refused", {})


def test_a_prompt_takes_the_other_lane_and_does_not_wait_behind_steps_that_join():
    steps = Steps()
    batch = steps.generate(20)
    assert steps.submit(group=steps.prompts).state is RequestState.STARTED
    assert steps.may_go_on(batch)

    steps = Steps()
    steps.generate(20)
    joining, prompt = steps.submit(steps=50), steps.submit(group=steps.prompts)
    assert (joining.state, prompt.state) == (RequestState.QUEUED, RequestState.STARTED)


def test_nobody_waits_to_join_a_full_batch():
    steps = Steps()
    batch = steps.generate(32)
    assert steps.submit(steps=50).state is RequestState.STARTED
    assert steps.may_go_on(batch)


def test_a_batch_that_generates_leaves_nobody_out_to_save_padding():
    steps = Steps()
    steps.by_length[255][1].seconds = 1e-4
    assert len(steps.generate(5).parts) == 5


@pytest.mark.parametrize(
    ("waiting", "at_once"),
    [
        ({}, True),
        ({"steps": 50}, False),
        ({"steps": 50, "priority": -1}, True),
        ({"priority": 1}, False),
    ],
    ids=["one step", "generating", "more urgent", "less urgent"],
)
def test_how_soon_a_batch_that_generates_gives_up_the_only_lane(waiting, at_once):
    steps = Steps(lanes=1)
    batch = steps.generate(2)
    steps.submit(group=steps.prompts, **waiting)
    assert steps.may_go_on(batch) is not at_once
    assert not steps.may_go_on(batch, after=TURN)


def test_a_batch_that_generates_gives_way_to_a_task_and_to_another_engine():
    steps = Steps(lanes=1)
    batch = steps.generate(2)
    steps.scheduler.measure(steps.engine, batch.bucket, steps.request(), {}, None, steps.now)
    assert not steps.may_go_on(batch)

    steps = Steps(lanes=1)
    batch = steps.generate(2)
    other = steps.scheduler.add_engine(2, Limits(1, 16, 32, 1000, 1 << 30))
    assert steps.may_go_on(batch)
    steps.scheduler.submit(other, steps.request(group=steps.prompts), steps.now)
    assert not steps.may_go_on(batch)
