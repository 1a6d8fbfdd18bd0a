"""Priorities, timeouts and a full queue, as a caller meets them."""

import math

import anyio
import numpy as np
import pytest

from tests.models import ROWS, rows
from tests.support import gather, logged, until
from trt_async import Error, Expired, InvalidInput, InvalidType, Overloaded
from trt_async.events import Dropped, Inferred


class Callers:
    """Sends requests one after another, and keeps how each ended, in the order of ending."""

    def __init__(self, engine, tasks):
        self.engine, self.tasks, self.ended = engine, tasks, {}

    async def send(self, name, count=1, **options):
        async def ask():
            try:
                y = (await self.engine.infer({"x": rows(count)}, **options))["y"]
                self.ended[name] = np.array_equal(y, 2 * rows(count))
            except Error as error:
                self.ended[name] = type(error)

        self.tasks.start_soon(ask)
        await anyio.wait_all_tasks_blocked()


def order_of_runs(harness, log):
    return [n for event in logged(harness, log, Inferred) for n in event.requests]


@pytest.mark.both_loops
async def test_lower_priorities_go_first_and_equals_in_order(dry, double, paused, log):
    engine = await dry.load(double, ROWS, lanes=1, graphs=0)
    async with anyio.create_task_group() as tasks:
        callers = Callers(engine, tasks)
        with paused():
            for number, priority in enumerate([9, 1, 0, np.int64(1), -(10**30), 0], 1):
                await callers.send(number, priority=priority)
    assert order_of_runs(dry, log) == [1, 5, 3, 6, 2, 4]
    assert set(callers.ended.values()) == {True}


@pytest.mark.both_loops
async def test_an_urgent_request_does_not_wait_for_a_full_batch_of_others(dry, double, paused, log):
    engine = await dry.load(double, ROWS, max_batch=8, lanes=1, graphs=0)
    async with anyio.create_task_group() as tasks:
        callers = Callers(engine, tasks)
        with paused():
            for number in range(1, 10):
                await callers.send(number, priority=1)
            await callers.send(10)
    assert [e.requests for e in logged(dry, log, Inferred)] == [(1,), (10,), tuple(range(2, 10))]


@pytest.mark.parametrize("max_batch", [None, 8])
@pytest.mark.both_loops
async def test_mixed_priorities_each_get_their_own_answer(harness, double, max_batch):
    engine = await harness.load(double, ROWS, max_batch, lanes=2)
    await engine.warmup({"x": (1, 4)})
    asking = (engine.infer({"x": rows(1, seed)}, priority=seed % 7 - 3) for seed in range(300))
    for seed, outputs in enumerate(await gather(*asking)):
        np.testing.assert_array_equal(outputs["y"], 2 * rows(1, seed))


@pytest.mark.both_loops
async def test_a_request_that_cannot_start_in_time_expires_and_never_runs(dry, double, paused, log):
    engine = await dry.load(double, ROWS, lanes=1, graphs=0)
    async with anyio.create_task_group() as tasks:
        callers = Callers(engine, tasks)
        with paused():
            await callers.send("running", timeout=0.01)
            await callers.send("late", timeout=0.02)
            await callers.send("impatient", timeout=0)
            await callers.send("patient", timeout=math.inf)
            await callers.send("very patient", timeout=1e300)
            await until(lambda: len(callers.ended) == 2)
    assert callers.ended == {
        **dict.fromkeys(["late", "impatient"], Expired),
        **dict.fromkeys(["running", "patient", "very patient"], True),
    }
    assert issubclass(Expired, TimeoutError)
    assert order_of_runs(dry, log) == [1, 4, 5]
    late = next(event for event in logged(dry, log, Dropped) if event.request == 2)
    assert (late.reason, late.queued_us >= 19_999) == ("expired", True)
    assert engine.statistics().expired == dry.report().requests.expired == 2


@pytest.mark.parametrize("max_batch", [None, 8])
@pytest.mark.both_loops
async def test_a_timeout_of_zero_runs_on_an_idle_engine(harness, double, max_batch):
    engine = await harness.load(double, ROWS, max_batch, lanes=1)
    await engine.warmup({"x": (1, 4)})
    np.testing.assert_array_equal((await engine.infer({"x": rows(1)}, timeout=0))["y"], 2 * rows(1))


@pytest.mark.both_loops
async def test_a_full_queue_refuses_its_least_urgent_request(dry, double, paused, log):
    engine = await dry.load(double, ROWS, lanes=1, max_queue=2, graphs=0)
    priorities = {"running": 5, "old": 1, "new": 1, "urgent": 0, "equal": 1}
    async with anyio.create_task_group() as tasks:
        callers = Callers(engine, tasks)
        with paused():
            for name, priority in priorities.items():
                await callers.send(name, priority=priority)
            assert callers.ended == {"new": Overloaded, "equal": Overloaded}
    assert [name for name in priorities if callers.ended[name] is True] == [
        "running",
        "old",
        "urgent",
    ]
    assert order_of_runs(dry, log) == [1, 4, 2]


async def test_the_queue_is_bounded_in_bytes_too(dry, double, paused):
    engine = await dry.load(double, ROWS, lanes=1, max_queue_bytes=10 * 16, graphs=0)
    async with anyio.create_task_group() as tasks:
        callers = Callers(engine, tasks)
        with paused():
            for name, count, priority in [("running", 1, 0), ("a", 6, 1), ("b", 4, 1), ("c", 1, 1)]:
                await callers.send(name, count, priority=priority)
            assert callers.ended == {"c": Overloaded}
            await callers.send("larger than the limit", 16)
    refused = {name for name, end in callers.ended.items() if end is not True}
    assert refused == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"priority": 0.5}, InvalidType),
        ({"priority": None}, InvalidType),
        ({"timeout": "1"}, InvalidType),
        ({"timeout": -1}, InvalidInput),
        ({"timeout": math.nan}, InvalidInput),
        ({"outputs": "y"}, InvalidType),
        ({"outputs": ["z"]}, InvalidInput),
        ({"device_outputs": "y"}, InvalidType),
        ({"device_outputs": ["y"], "outputs": []}, InvalidInput),
    ],
)
async def test_a_wrong_option_is_named(dry, double, options, error):
    engine = await dry.load(double, ROWS)
    with pytest.raises(error, match=next(iter(options))):
        await engine.infer({"x": rows(1)}, **options)
