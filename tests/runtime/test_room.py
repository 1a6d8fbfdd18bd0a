"""Several engines under one memory limit."""

import threading

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import rows, save
from tests.support import gather, until
from trt_async import Closed, DeviceFault, OutOfMemory

pytestmark = pytest.mark.both_loops

MIB = 1 << 20
HEAVY = "heavy (float[n, 4] x) => (float[n, 4] y) { top = ReduceMax(w) y = Add(x, top) }"


class Crowd:
    """A limit of 32 units. On a GPU the unit is larger, for contexts count against it too."""

    def __init__(self, harness, model, unit):
        self.harness, self.model, self.unit = harness, model, unit

    async def load(self, **options):
        shapes = {"x": ((1, 4), (1, 4), (40 * self.unit // 16, 4))}
        return await self.harness.load(self.model, shapes, **options)

    async def hog(self):
        """An idle engine, whose lanes and graphs have all that they may take."""
        engine = await self.load()
        await engine.warmup({"x": (2 * self.unit // 16, 4)})
        assert engine.statistics().lanes > 1
        return engine

    async def ask(self, engine, units):
        x = np.tile(rows(16), (int(units * self.unit) // 256, 1))
        assert np.array_equal((await engine.infer({"x": x}))["y"], x + x)


@pytest.fixture
async def crowd(backend, log, double):
    unit = MIB if backend == "dry-run" else 32 * MIB
    async with trt_async.open_harness(log, backend=backend, memory_limit=32 * unit) as harness:
        yield Crowd(harness, double, unit)
    (run,) = trt_async.check(log).runs
    assert {finding.check for finding in run.findings} <= {"device"}
    assert run.live_bytes == 0
    assert run.peak_bytes <= 32 * unit


dry_run_only = pytest.mark.parametrize("backend", ["dry-run"])


@pytest.fixture
def heavy(tmp_path):
    return save(tmp_path, HEAVY, "heavy.onnx", w=np.zeros(14 * MIB // 4, np.float32))


async def test_a_request_takes_the_spare_lanes_of_another_engine(crowd):
    other, hog = await crowd.load(), await crowd.hog()
    await crowd.ask(other, 10)
    assert (hog.statistics().lanes, hog.statistics().graphs) == (1, 1)
    await crowd.ask(hog, 2)


async def test_engines_that_do_not_fit_at_once_take_turns(crowd):
    first, second = await crowd.load(), await crowd.hog()
    for engine in (first, second) * 2:
        await crowd.ask(engine, 15)
    assert (first.statistics().failed, second.statistics().failed) == (0, 0)


@pytest.mark.parametrize("count", [2, 3])
async def test_so_do_engines_that_are_all_busy(crowd, count):
    engines = [await crowd.load() for _ in range(count)]

    async def caller(engine):
        for _ in range(4):
            await crowd.ask(engine, 15)

    assert await gather(*map(caller, engines * 2)) == [None] * 2 * count


async def test_a_request_that_can_never_fit_fails_while_another_engine_is_busy(crowd):
    greedy, busy = await crowd.load(), await crowd.load()
    over = False

    async def caller():
        while not over:
            await crowd.ask(busy, 1.5)

    async def hopeless():
        nonlocal over
        try:
            await until(lambda: busy.statistics().requests > 8)
            await crowd.ask(greedy, 33)
        finally:
            over = True

    error, *others = await gather(hopeless(), *(caller() for _ in range(4)))
    assert (type(error), others) == (OutOfMemory, [None] * 4)


@dry_run_only
async def test_a_request_that_can_never_fit_fails_however_often_memory_changes_hands(crowd):
    engine = await crowd.load()
    crowd.harness._device.outputs.flush = lambda: True
    with anyio.fail_after(60), pytest.raises(OutOfMemory):
        await crowd.ask(engine, 33)
    assert engine.statistics().executions > 8


@dry_run_only
async def test_what_a_failed_request_left_in_its_lane_can_be_taken(crowd, tmp_path):
    text = """two (float[n, 1] x) => (float[n, 64] y, float[n, 64] z) <int64[2] wide = {1, 64}> {
        y = Expand(x, wide) z = Neg(y) }"""
    model, count = save(tmp_path, text, "two.onnx"), 20 * MIB // 256
    engine = await crowd.harness.load(model, {"x": ((1, 1), (1, 1), (count, 1))})
    with pytest.raises(OutOfMemory, match="memory_limit"):  # For its second output.
        await engine.infer({"x": np.ones((count, 1), "f")})
    await crowd.ask(await crowd.load(), 8)


@dry_run_only
async def test_an_engine_gives_up_the_buffers_of_its_other_profile(crowd):
    count = 12 * MIB // 16
    shapes = [
        {"x": ((low, 4), (low, 4), (high, 4))} for low, high in [(1, count - 1), (count,) * 2]
    ]
    engine = await crowd.harness.load(crowd.model, shapes)
    for units in (11, 12, 11):
        await crowd.ask(engine, units)


@dry_run_only
async def test_a_warm_up_takes_spare_lanes(crowd):
    engine, hog = await crowd.load(), await crowd.hog()
    await engine.warmup({"x": (8 * MIB // 16, 4)})
    assert hog.statistics().lanes == 1


@dry_run_only
async def test_a_load_takes_spare_lanes_and_fails_no_request(crowd, heavy):
    hog, loaded = await crowd.hog(), []

    async def caller():
        while not loaded:
            await crowd.ask(hog, 2)

    async def load():
        loaded.extend(await gather(crowd.harness.load(heavy, max_batch=2)))

    assert await gather(load(), *(caller() for _ in range(8))) == [None] * 9
    assert loaded[0].ready
    assert hog.statistics().lanes == 1


@dry_run_only
async def test_a_load_does_not_take_the_buffers_that_requests_need(crowd, heavy):
    engine = await crowd.load()
    await crowd.ask(engine, 10)
    with pytest.raises(OutOfMemory, match="memory_limit"):
        await crowd.harness.load(heavy, max_batch=2)
    await crowd.ask(engine, 10)


@dry_run_only
@pytest.mark.parametrize("ending", ["cancel", "close", "fault"])
async def test_a_wait_for_room_can_be_cut_short(crowd, heavy, ending):
    hog, dispatcher = await crowd.hog(), crowd.harness._dispatcher
    results, lanes = [], hog.statistics().lanes

    async def load():
        with waiting:
            results.extend(await gather(crowd.harness.load(heavy, max_batch=2)))

    async with anyio.create_task_group() as tasks:
        waiting, held = anyio.CancelScope(), threading.Event()
        hog._served.replica.worker.submit(lambda: held.wait(60))
        tasks.start_soon(load)
        await until(lambda: dispatcher.scheduler.memory.claims)
        assert hog.statistics().lanes == 1 < lanes
        if ending == "cancel":
            waiting.cancel()
        elif ending == "fault":
            dispatcher.step(dispatcher.scheduler.failed, DeviceFault("it broke"))
        else:
            tasks.start_soon(lambda: crowd.harness._close(drain=True))
            await until(lambda: not crowd.harness.healthy)
            held.set()
        await until(lambda: not dispatcher.scheduler.memory.claims)
        held.set()
    expected = {"cancel": [], "close": [Closed], "fault": [DeviceFault]}[ending]
    assert [type(result) for result in results] == expected
