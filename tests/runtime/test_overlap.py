"""Heavy batches, which take turns on the GPU."""

import contextlib
import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.models import ROWS
from tests.support import gather, until
from trt_async import InferenceError
from trt_async.execution import overlap
from trt_async.testing import ForeignStream

LANES = 5


@pytest.fixture(autouse=True)
def all_heavy(monkeypatch):
    monkeypatch.setattr("trt_async.scheduling.engine.is_heavy", lambda batch: True)


def row(number):
    return np.full((1, 4), number, np.float32)


async def load(harness, model):
    engine = await harness.load(model, shapes=ROWS, lanes=LANES)
    await engine.warmup({"x": row(0)})
    await anyio.to_thread.run_sync(engine._served.replica.worker.flush)  # It may occupy the driver.
    return engine


@contextlib.asynccontextmanager
async def held_up(engine, inputs):
    """Launch a batch for each. Give the numbers answered, and an event that lets each one run."""
    answered, by_stream = set(), {}
    for instance in engine._served.replica.instances:
        by_stream[instance.lane.stream] = event = threading.Event()
        instance.lane.stream.raw.put(event.wait)

    async def ask(number, x):
        assert_array_equal((await engine.infer({"x": x}))["y"], 2 * row(number))
        answered.add(number)

    jobs, launched = engine._served.jobs, engine._dispatcher.jobs.launched
    async with anyio.create_task_group() as tasks:
        try:
            for number, x in enumerate(inputs):
                tasks.start_soon(ask, number, x)
                await until(lambda number=number: len(launched) > number)
            yield answered, [by_stream[job.stream] for job in jobs.values()]
        finally:
            for event in by_stream.values():
                event.set()


async def test_they_get_their_own_answers(harness, double):
    engine = await load(harness, double)
    answers = await gather(*(engine.infer({"x": row(number)}) for number in range(100)))
    assert_array_equal([each["y"] for each in answers], [2 * row(n) for n in range(100)])
    assert len(harness._device.overlap._ends) == overlap.AT_A_TIME


async def test_one_waits_for_the_last_but_two(dry, double):
    engine = await load(dry, double)
    async with held_up(engine, map(row, range(LANES))) as (answered, events):
        for number in (4, 3, 2, 0):
            events[number].set()
        await until(lambda: answered >= {0, 2, 3})
        await anyio.sleep(0.02)
        assert answered == {0, 2, 3}
    assert answered == {0, 1, 2, 3, 4}


async def test_but_not_if_that_takes_much_longer(dry, double):
    engine = await load(dry, double)
    dry._device.overlap._ends.extend([(never := threading.Event(), 1000)] * 3)
    try:
        async with held_up(engine, map(row, range(2))) as (answered, events):
            events[1].set()
            await until(lambda: answered == {1})
    finally:
        never.set()


async def test_nor_for_the_producer_of_another_batch(dry, double):
    engine = await load(dry, double)
    with ForeignStream(dry) as stream, contextlib.ExitStack() as pause:
        pause.enter_context(stream.paused())
        inputs = [row(0), stream.produce(row(1)), row(2), row(3), row(4)]
        async with held_up(engine, inputs) as (answered, events):
            with pause:
                for event in events:
                    event.set()
                await until(lambda: answered == {0, 2, 3, 4})


async def test_the_mark_of_a_lane_that_has_closed_holds_up_nothing(harness, double):
    for _ in range(2):
        async with await load(harness, double) as engine:
            answers = await gather(*(engine.infer({"x": row(number)}) for number in range(20)))
        assert_array_equal([each["y"] for each in answers], [2 * row(n) for n in range(20)])


@pytest.mark.parametrize("method", ["wait_for_turn", "launched"])
async def test_a_batch_whose_turn_fails_holds_up_no_other(dry, double, monkeypatch, method):
    def fail(*_):
        monkeypatch.setattr(overlap.Overlap, method, original)
        raise InferenceError("the driver refused")

    engine, original = await load(dry, double), getattr(overlap.Overlap, method)
    monkeypatch.setattr(overlap.Overlap, method, fail)
    answers = await gather(*(engine.infer({"x": row(number)}) for number in range(20)))
    failed = [n for n, each in enumerate(answers) if isinstance(each, InferenceError)]
    assert len(failed) == 1
    for number in {*range(20)} - {*failed}:
        assert_array_equal(answers[number]["y"], 2 * row(number))
    assert not dry.report().findings


async def test_the_scheduler_hears_how_long_each_waited(dry, double):
    engine = await load(dry, double)
    async with held_up(engine, map(row, range(3))):
        batches = [*engine._served.jobs]
    assert [batch.waited > 0 for batch in batches] == [False, True, True]


async def test_a_light_batch_neither_waits_nor_is_waited_for(dry, double, monkeypatch):
    engine, heavy = await load(dry, double), iter([True, True, True, False])
    monkeypatch.setattr("trt_async.scheduling.engine.is_heavy", lambda batch: next(heavy))
    async with held_up(engine, map(row, range(LANES))) as (answered, events):
        events[4].set()
        await until(lambda: answered == {4})
        assert not any(end.is_set() for end, _ in dry._device.overlap._ends)
