"""The engines of one harness share lanes, with their scratch memory, and take turns on them."""

import contextlib

import anyio
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather, logged, until
from trt_async.backends.dry_run.model import DryRunModel
from trt_async.events import Inferred, LaneOpened

NEGATE = "negate (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"


@pytest.fixture
def negate(tmp_path):
    return save(tmp_path, NEGATE, "negate.onnx")


async def check(engine, factor, seed, **options):
    x = rows(1 + seed % 3, seed)
    assert_array_equal((await engine.infer({"x": x}, **options))["y"], factor * x)


@contextlib.asynccontextmanager
async def in_use(engine, factor):
    """Keep an engine busy, and check its every answer."""

    async def call(seed):
        while True:
            await check(engine, factor, seed := seed + 4)

    async with anyio.create_task_group() as tasks:
        for seed in range(4):
            tasks.start_soon(call, seed)
        yield
        before = engine.statistics().requests
        await until(lambda: engine.statistics().requests > before + 8)
        tasks.cancel_scope.cancel()


async def test_engines_on_one_lane_each_get_their_own_answers(harness, double, negate, log):
    first = await harness.load(double, ROWS, 4, lanes=1)
    second = await harness.load(negate, ROWS, 4, lanes=1)
    calls = [check(*each, seed) for seed in range(40) for each in [(first, 2), (second, -1)]]
    assert await gather(*calls) == [None] * 80
    assert len({event.lane for event in logged(harness, log, LaneOpened)}) == 1


async def test_scratch_memory_is_shared_and_goes_with_its_last_user(dry, double, monkeypatch):
    monkeypatch.setattr(DryRunModel, "scratch_size", 8 << 20)
    engines = [await dry.load(double, ROWS, lanes=1) for _ in range(3)]
    for engine in engines:
        assert dry.statistics().live_bytes >> 20 == 8
        await check(engine, 2, 0)
        await engine.aclose()
    assert dry.statistics().live_bytes == 0


async def test_an_engine_loads_fails_and_closes_beside_one_that_serves(harness, double, negate):
    async with in_use(await harness.load(double, ROWS, 4, lanes=2), 2):
        with pytest.raises(trt_async.InvalidInput):
            await harness.load(negate, ROWS, example={"x": rows(17)})
        async with await harness.load(negate, ROWS, 4, lanes=2) as other, in_use(other, -1):
            await other.warmup()


async def turns(harness, paused, log, requests):
    """The engines in the order that they ran, given requests that came while the first one ran."""
    async with anyio.create_task_group() as tasks:
        with paused():
            for engine, priority in requests:
                tasks.start_soon(lambda e=engine, p=priority: check(e, 2, 0, priority=p))
                await anyio.wait_all_tasks_blocked()
    return [event.engine for event in logged(harness, log, Inferred)]


async def test_priorities_hold_across_engines(dry, double, paused, log):
    a, b, c = [await dry.load(double, ROWS, lanes=1, graphs=0) for _ in range(3)]
    order = await turns(dry, paused, log, [(a, 5), (a, 3), (b, 4), (c, 2), (b, 1)])
    assert order == [engine.id for engine in (a, b, c, a, b)]


async def test_a_long_queue_does_not_starve_another_engine(dry, double, paused, log):
    a, b = [await dry.load(double, ROWS, lanes=1, graphs=0) for _ in range(2)]
    order = await turns(dry, paused, log, [(a, 0)] * 6 + [(b, 0)] * 2)
    assert order == [engine.id for engine in (a, b, a, b, a, a, a, a)]


@pytest.mark.both_loops
async def test_an_engine_that_is_cancelled_while_it_runs_hands_on_its_lane(dry, double, paused):
    leaving, staying = [await dry.load(double, ROWS, lanes=1) for _ in range(2)]
    async with anyio.create_task_group() as tasks:
        with paused(), anyio.CancelScope() as scope:
            async with leaving, anyio.create_task_group() as own:
                own.start_soon(check, leaving, 2, 0)
                await until(lambda: leaving.statistics().running)
                tasks.start_soon(check, staying, 2, 1)
                await until(lambda: staying.statistics().queued)
                scope.cancel()
    await leaving.aclose()
    await check(staying, 2, 2)
    assert staying.statistics().requests == 2


async def test_an_interrupt_strands_no_caller_whose_request_had_ended(double):
    def interrupted(wakeups):
        if vars(harness._waiters).pop("wake", None):
            raise TimeoutError  # As a signal's handler may.
        harness._waiters.wake(wakeups)

    async def call():
        ended.extend(await gather(check(engine, 2, 0)))

    async with trt_async.open_harness(backend="dry-run") as harness:
        engine, ended = await harness.load(double, ROWS, lanes=1), []
        (running := harness._device.backend.memory.running).clear()
        with anyio.fail_after(10):
            async with anyio.create_task_group() as tasks:
                try:
                    tasks.start_soon(call)
                    tasks.start_soon(call)
                    await anyio.wait_all_tasks_blocked()
                    harness._waiters.wake = interrupted
                    with pytest.raises(TimeoutError):
                        await engine.__aexit__(KeyboardInterrupt, KeyboardInterrupt(), None)
                finally:
                    running.set()
    assert trt_async.Closed in map(type, ended)
