import asyncio
import contextlib
import itertools
import random
import threading

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import ROWS, rows
from tests.support import gather, logged, until
from trt_async.events import Dropped


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.both_loops
async def test_queued_work_is_dropped_and_running_work_keeps_its_lane(
    dry, double, paused, log, warm
):
    engine = await dry.load(double, ROWS, lanes=1)
    if warm:
        await engine.warmup({"x": (1, 4)})
    with paused():
        async with anyio.create_task_group() as tasks:
            for seed in range(3):
                tasks.start_soon(engine.infer, {"x": rows(1, seed)})
            await until(lambda: engine.statistics().queued == 2)
            tasks.cancel_scope.cancel()
        statistics = engine.statistics()
        assert (statistics.cancelled, statistics.queued, statistics.running) == (3, 0, 1)
    np.testing.assert_array_equal((await engine.infer({"x": rows(1, 9)}))["y"], 2 * rows(1, 9))
    assert [event.reason for event in logged(dry, log, Dropped)] == ["cancelled"] * 3


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancellation_of_a_polling_task_leaves_the_lane_to_the_harness(
    dry, double, paused
):
    engine = await dry.load(double, ROWS, lanes=1)
    await engine.warmup({"x": (1, 4)})
    for layout in engine._served.replica.instances[0].replays:
        layout.seconds = 1e-6
    with paused():
        task = asyncio.create_task(engine.infer({"x": rows(1, 1)}))
        await asyncio.sleep(0)
        task.cancel()
        following = asyncio.create_task(engine.infer({"x": rows(1, 2)}))
        await until(task.cancelled)
        assert (engine.statistics().running, engine.statistics().queued) == (1, 1)
    np.testing.assert_array_equal((await following)["y"], 2 * rows(1, 2))


@pytest.mark.parametrize("max_batch", [None, 8])
@pytest.mark.both_loops
async def test_answers_are_right_under_random_timeouts(harness, double, max_batch):
    engine = await harness.load(double, ROWS, max_batch)
    await engine.warmup({"x": (1, 4)})
    chance, answered = random.Random(0), []

    async def caller(first):
        for seed in range(first, first + 30):
            x = rows(1 + seed % 2, seed)
            with anyio.move_on_after(chance.choice([0, 1e-4, 1e-3, 60])):
                np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
                answered.append(seed)

    assert await gather(*(caller(100 * i) for i in range(16))) == [None] * 16
    assert 0 < len(answered) < 16 * 30
    assert engine.statistics().cancelled


class CancelAt:
    """Awaits a coroutine, and cancels it as it suspends for the nth time."""

    def __init__(self, coroutine, n, cancel):
        self.coroutine, self.n, self.cancel, self.fired = coroutine, n, cancel, False

    def __await__(self):
        resume, value = self.coroutine.send, None
        for count in itertools.count():
            try:
                signal = resume(value)
            except StopIteration:
                return
            if count == self.n:
                self.fired = True
                self.cancel()
            try:
                resume, value = self.coroutine.send, (yield signal)
            except BaseException as error:
                resume, value = self.coroutine.throw, error


@pytest.mark.parametrize(
    ("anyio_backend", "native"), [("asyncio", False), ("asyncio", True), ("trio", False)]
)
async def test_cancellation_at_every_await_leaves_a_whole_run_and_no_thread(
    backend, double, tmp_path, native
):
    async def life(log):
        async with trt_async.open_harness(log, backend=backend) as harness:
            engine = await harness.load(double, ROWS, lanes=2)
            await engine.infer({"x": rows(1)})
            await engine.warmup({"x": (2, 4)})
            await engine.infer({"x": rows(2)})
            await engine.aclose()
            await harness.load(double, ROWS)

    async def attempt(n):
        with anyio.CancelScope() as scope, contextlib.suppress(asyncio.CancelledError):
            cancel = asyncio.current_task().cancel if native else scope.cancel
            stepper = CancelAt(life(tmp_path / f"{n}.jsonl"), n, cancel)
            await stepper
        return stepper.fired

    def ours():
        return {t for t in threading.enumerate() if "trt-async" in t.name and "jan" not in t.name}

    before = ours()
    for n in itertools.count():
        fired = await (asyncio.create_task(attempt(n)) if native else attempt(n))
        await until(lambda: ours() <= before)
        (run,) = trt_async.check(tmp_path / f"{n}.jsonl").runs
        assert (run.ended, run.findings, run.live_bytes) == (True, (), 0)
        if not fired:
            break
    assert n >= 10


@pytest.mark.both_loops
async def test_a_cancelled_close_still_closes(dry, double, paused):
    engine = await dry.load(double, ROWS)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(engine.infer, {"x": rows(1)})
            await until(lambda: engine.statistics().running)
            with anyio.move_on_after(0):
                await engine.aclose()
            assert dry.statistics().live_bytes
    await until(lambda: not dry.statistics().engines)
    assert dry.statistics().live_bytes == 0
