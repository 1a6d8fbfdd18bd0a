"""Any order of events keeps the rules in ``audit.py``, and can be followed by a close that ends.

Hypothesis finds short failures and shrinks them. Its runs seldom get deep, so the same moves are
also played at random for much longer, with weights that keep the engines busy. Those runs must
reach every state and situation in ``GOALS``, or the rules would hold for want of a test.
"""

import random
import sys
from math import inf

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.scheduling.simulation import Simulation, make_group
from trt_async import errors
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.instances import WORTH_EVICTING
from trt_async.scheduling.paging import Need
from trt_async.scheduling.states import EngineState, JobState, RequestState, WeightsState


def veto(message):
    error = errors.OutOfMemory(message)
    error.vetoed = True
    return error


ERRORS = [errors.InferenceError, errors.OutOfMemory, errors.OutOfMemory, veto, errors.CallbackError]
LIMITS = {
    "lanes": [1, 2, 4, 6],
    "graphs": [16, 2, 0],
    "max_queue": [40, 6, 1],
    "max_queue_bytes": [10_000, 100],
    "size_class": [0, 0, 0, 1],
    "weights": [0, 10, 10, 25],
    "audit": [False, True],
}
GOALS = {
    *map(repr, [*JobState, *EngineState, *TaskKind, *WeightsState, *Need]),
    *map(repr, {*RequestState} - {RequestState.NEW, RequestState.QUEUED, RequestState.STARTED}),
    *(f"{kind} behind another engine" for kind in ("open", "close", "evict", "capture")),
    "a split of what had run",
    "a split of what had not run",
    "a turn",
    "an overtaking",
    "two size classes at work",
    "a pause for memory",
    "a turn for memory",
    "closed with a batch running",
    "exempt requests beyond a full queue",
    "a claim that waits",
    "a mismatch",
}
ANY = range(12)  # This picks one of the engines, batches, tasks or requests that there are.

#: Each move's weight in a long run, and the values of each of its arguments.
MOVES = {}


def move(weight, when=lambda self: True, **arguments):
    def register(method):
        MOVES[method.__name__] = weight, when, arguments
        strategies = {name: st.sampled_from(values) for name, values in arguments.items()}
        return precondition(when)(rule(**strategies)(method))

    return register


def pick(items, index):
    return list(items)[index % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim, self.groups = Simulation(), {}

    @initialize(
        engines=st.lists(
            st.fixed_dictionaries({name: st.sampled_from(v) for name, v in LIMITS.items()}),
            min_size=1,
            max_size=3,
        ),
        warm=st.booleans(),
    )
    def load(self, engines, warm):
        sim = self.sim
        for limits in engines:
            self.add_engine(**limits)
            audit = sim.engines[-1]
            sim.get_ready(audit, self.groups[audit][0])
            for _ in range(limits["lanes"] - 1 if warm else 0):
                sim.grow(audit)
                sim.settle()

    @move(0.3, lambda self: len(self.sim.scheduler.engines) < 4, **LIMITS)
    def add_engine(self, **limits):
        audit = self.sim.add_engine(max_batch=4, **limits)
        usual = [make_group(1, 2, 4), make_group(1, 2, 4)]
        self.groups[audit] = [*usual, make_group(2, 4, capacity=3), make_group(1)]

    def teardown(self):
        # After a failure the books are torn, and a second failure would hide the first.
        if sys.exc_info()[1] is None:
            self.sim.wind_up()

    def unended(self):
        return [(audit, request) for audit in self.sim.engines for request in audit.unended]

    def unlaunched(self):
        states = (JobState.STARTING, JobState.COPYING, JobState.ON_WORKER)
        return [batch for batch in self.sim.batches() if batch.state in states]

    def revisits(self):
        return [audit for audit in self.sim.engines if audit.revisits]

    def mature(self):
        """An ending that came at once would leave the rest of the run with nothing to do."""
        return len(self.sim.history) > 25

    @move(
        30,
        engine=ANY,
        group=[0, 0, 0, 1, 1, 2, 3],
        rows=[1, 1, 1, 1, 2, 3, 4, 5, 13],
        priority=[0, 0, 0, 0, 1, 1, -1, 7],
        timeout=[inf, inf, inf, 0, 0.002, 1],
        nbytes=[1, 10, 10, 45, 150],
        copies=[1, 1, 1, 1, 2, 6],
    )
    def submit(self, engine, group, rows, copies, **options):
        audit = pick(self.sim.engines, engine)
        group = self.groups[audit][group]
        for _ in range(copies):
            self.sim.submit(audit, group, rows if group.capacity > 1 else 1, **options)

    @move(
        3,
        engine=ANY,
        count=[1, 3, 12],
        rows=[1, 1, 5],
        priority=[0, 0, 1, -1],
        timeout=[inf, inf, 0, 1],
    )
    def submit_all(self, engine, **options):
        audit = pick(self.sim.engines, engine)
        self.sim.submit_all(audit, self.groups[audit][0], nbytes=45, **options)
        if len(audit.waiting()) > len(audit.bounded()) >= audit.limits.max_queue:
            self.sim.reached.add("exempt requests beyond a full queue")

    @move(
        8,
        engine=ANY,
        shape=[(1, 2), (1, 3), (1, 4), (2, 2)],
        priority=[0, 0, 0, 1, -1],
        timeout=[inf, inf, 0.002, 1],
    )
    def submit_bundle(self, engine, shape, **options):
        audit, (rows, count) = pick(self.sim.engines, engine), shape
        if audit.engine.has_room(count, 10 * count):
            self.sim.submit(audit, self.groups[audit][0], rows, nbytes=10, count=count, **options)

    @move(3, unended, which=ANY, member=ANY)
    def withdraw(self, which, member):
        audit, bundle = pick(self.unended(), which)
        self.sim.withdraw(audit, bundle, member % bundle.count, member % bundle.count + 1)

    @move(1, engine=ANY, group=ANY)
    def measure(self, engine, group):
        audit = pick(self.sim.engines, engine)
        self.sim.measure(audit, pick(self.groups[audit], group))

    @move(10, unlaunched, which=ANY, way=["launch", "launch", "hand_over", "await_copies"])
    def launch(self, which, way):
        batch = pick(self.unlaunched(), which)
        if batch.state is JobState.ON_WORKER or (batch.state, way) == ("copying", "await_copies"):
            way = "launch"
        getattr(self.sim, way)(batch)

    @move(15, lambda self: self.sim.auditing(), which=ANY, fails=[False] * 9 + [True])
    def end_audit(self, which, fails):
        self.sim.end_audit(pick(self.sim.auditing(), which), fails=fails)

    @move(5, lambda self: self.sim.batches(), which=ANY)
    def claim_job(self, which):
        self.sim.claim_job(pick(self.sim.batches(), which))

    @move(1, engine=ANY, group=ANY, bucket=ANY)
    def become_popular(self, engine, group, bucket):
        """It would take long runs for a bucket to be used enough to evict another."""
        pick(pick(self.groups[pick(self.sim.engines, engine)], group).buckets, bucket).uses += 500

    @move(3, unended, which=ANY)
    def cancel(self, which):
        self.sim.cancel(*pick(self.unended(), which))

    @move(2, unended)
    def expire(self):
        for audit, request in self.unended():
            self.sim.expire(audit, request)

    @move(8, seconds=[0.001, 0.001, 0.003, 2, 6, 100, 4000])
    def wait(self, seconds):
        self.sim.now += seconds

    @move(20, revisits, which=ANY)
    def revisit(self, which):
        self.sim.revisit(pick(self.revisits(), which))

    @move(45, lambda self: self.sim.batches(), which=ANY, fixed=[0.0, 1e-3, 1e-2], big=[0, 1])
    def finish(self, which, fixed, big):
        batch = pick(self.sim.batches(), which)
        batch.instance.largest_buffer = big * 2 * WORTH_EVICTING
        self.sim.finish(batch, None, fixed + 1e-3 * batch.bucket.rows)

    @move(4, lambda self: self.sim.batches(), which=ANY, error=[*ERRORS, errors.Uncapturable])
    def fail_batch(self, which, error):
        self.sim.finish(pick(self.sim.batches(), which), error("a batch failed"))

    @move(25, lambda self: self.sim.tasks(), which=ANY)
    def end_task(self, which):
        task = pick(self.sim.tasks(), which)
        self.sim.end_task(task, None, 2e-3 if task.kind is TaskKind.CAPTURE else 0.0)

    @move(3, lambda self: self.sim.tasks(), which=ANY, error=[*ERRORS, errors.Uncapturable])
    def fail_task(self, which, error):
        self.sim.end_task(pick(self.sim.tasks(), which), error("a task failed"))

    @move(1, engine=ANY)
    def grow(self, engine):
        self.sim.grow(pick(self.sim.engines, engine))

    @move(2, engine=ANY, instance=ANY, group=ANY, bucket=ANY)
    def warm(self, engine, instance, group, bucket):
        audit = pick(self.sim.engines, engine)
        group = pick(self.groups[audit], group)
        self.sim.warm(audit, pick(audit.instances, instance), group, pick(group.buckets, bucket))

    @move(0.5, error=[errors.OutOfMemory, errors.OutOfMemory, veto], ago=[0, 10])
    def claim(self, error, ago):
        if self.sim.claim(error("a load failed"), ago) in self.sim.waiters:
            self.sim.reached.add("a claim that waits")

    @move(2, lambda self: self.sim.claims, which=ANY)
    def release(self, which):
        self.sim.release(pick(self.sim.claims, which))

    @move(15, lambda self: any(not page.out for page in self.sim.mapping()))
    def map_page(self):
        self.sim.map_page(*self.sim.mapping())

    @move(20, lambda self: self.sim.pages(), which=ANY, error=[None] * 6 + ERRORS[:3])
    def end_page(self, which, error):
        self.sim.end_page(pick(self.sim.pages(), which), error and error("a move failed"))

    @move(0.5, lambda self: len(self.sim.loads) < 2)
    def begin_load(self):
        self.sim.begin_load()

    @move(3, lambda self: self.sim.loads, which=ANY, shortfall=[0, 1, 1, 15])
    def go_on_loading(self, which, shortfall):
        if not self.sim.load_waits(load := pick(sorted(self.sim.loads), which)):
            self.sim.page_for_load(load, shortfall) if shortfall else self.sim.end_load(load)

    @move(0.5)
    def freed(self):
        self.sim.freed()

    @move(0.3, mature, engine=ANY, drain=[True, True, False])
    def close(self, engine, drain):
        self.sim.close(pick(self.sim.engines, engine), drain=drain)

    @move(0.1, mature, engine=ANY)
    def interrupt(self, engine):
        if not (audit := pick(self.sim.engines, engine)).closed:
            self.sim.interrupt(audit)

    @move(5, lambda self: self.sim.torn_down(), which=ANY)
    def report_closed(self, which):
        self.sim.report_closed(pick(self.sim.torn_down(), which))

    @move(0.1, mature, where=["batch", "task", "elsewhere"], which=ANY)
    def fault(self, where, which):
        sim, fault = self.sim, errors.DeviceFault("the GPU failed")
        if where == "batch" and sim.batches():
            sim.finish(pick(sim.batches(), which), fault)
        elif where == "task" and sim.tasks():
            sim.end_task(pick(sim.tasks(), which), fault)
        else:
            sim.fail(fault)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=100, stateful_step_count=60)


@pytest.mark.parametrize("seeds", range(0, 180, 60))
def test_long_random_runs_keep_the_rules_and_close(seeds):
    reached = set().union(*(play(seed, 1 + seed % 3, LIMITS) for seed in range(seeds, seeds + 60)))
    assert GOALS - reached == set()


def test_long_random_runs_with_many_engines_that_are_paged():
    limits = LIMITS | {"weights": [10, 10, 25]}
    reached = set().union(*(play(seed, 5, limits) for seed in range(60)))
    assert "a move beside a copy" in reached


def play(seed, count, limits):
    print("seed", seed)
    draw, machine = random.Random(seed), Machine()
    engines = [{name: draw.choice(v) for name, v in limits.items()} for _ in range(count)]
    machine.load(engines, warm=draw.random() < 0.7)
    # Each run leans its own way, so that some are overloaded and some fail often.
    weights = {name: weight * draw.choice([0.3, 1, 3]) for name, (weight, _, _) in MOVES.items()}
    for _ in range(600):
        (name,) = draw.choices(list(weights), list(weights.values()))
        _, when, arguments = MOVES[name]
        if when(machine):
            getattr(machine, name)(**{key: draw.choice(v) for key, v in arguments.items()})
    # A close must end even if no batch ever succeeds again.
    error = draw.choice([None, None, *ERRORS])
    machine.sim.wind_up(error and error("every batch fails"))
    endings = {repr(request.state) for audit in machine.sim.engines for request in audit.entries}
    return machine.sim.reached | endings
