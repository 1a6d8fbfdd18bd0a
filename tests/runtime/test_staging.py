"""Large pageable inputs, which are copied into the pinned pool in the background."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import save
from tests.support import gather, logged, until
from trt_async.backends import writes
from trt_async.events import Leased
from trt_async.execution.instance import Instance
from trt_async.execution.stager import WORTH_STAGING
from trt_async.runtime import jobs

WIDTH = WORTH_STAGING // 4 + 1  # The second input is then at no multiple of 16 bytes by itself.
MODEL = f"""m (float[n, {WIDTH}] x, int8[n, 3] small, float[n, {WIDTH}] z) => (float[n, 1] y)
    <int64[1] one = {{1}}> {{
    d = Sub(x, z)  a = ReduceSum(d, one)  f = Cast <to = 1> (small)  b = ReduceSum(f, one)
    y = Add(a, b) }}"""

pytestmark = pytest.mark.skipif(not writes.is_available(), reason="needs POSIX asynchronous I/O")


def request(seed):
    x, z = np.random.default_rng(seed).integers(9, size=(2, 1, WIDTH)).astype("f")
    return {"x": x, "small": np.full((1, 3), seed % 100, np.int8), "z": z}


def check(seed, outputs):
    x, small, z = request(seed).values()
    assert_array_equal(outputs["y"], [[x.sum() - z.sum() + small.sum()]])


async def load(harness, folder, **options):
    """By its return the pool has blocks for inputs, which a caller never waits to have pinned."""
    options = {"max_batch": 4, "lanes": 2, "audit": False} | options
    engine = await harness.load(save(folder, MODEL), **options)
    await engine.warmup()
    await gather(*[engine.infer(request(seed)) for seed in range(4)])
    await until(lambda: not harness._device.stager._is_pinning)
    return engine


def staged(harness, log):
    return sum(event.purpose == "inputs" for event in logged(harness, log, Leased))


class HeldWrites:
    """A write begins only on ``release``."""

    def __init__(self, monkeypatch):
        self.held, self._real, self._released = [], writes._library(), threading.Event()
        slow = self._real._replace(write=self._write, error=self._error, suspend=self._suspend)
        monkeypatch.setattr(writes, "_library", lambda: slow)

    def _write(self, control):
        return self._real.write(control) if self._released.is_set() else self.held.append(control)

    def _error(self, control):
        return self._real.error(control) if self._released.is_set() else writes.errno.EINPROGRESS

    def _suspend(self, *arguments):
        self._released.wait()
        return self._real.suspend(*arguments)

    def release(self):
        while self.held:
            self._real.write(self.held.pop())
        self._released.set()


@pytest.fixture
def hold(monkeypatch):
    """Call it to hold back all further writes. The loop waits for them as long as it takes."""
    made = []

    def begin():
        monkeypatch.setattr(jobs, "PATIENCE", 1000)
        made.append(HeldWrites(monkeypatch))
        return made[0]

    yield begin
    for each in made:
        each.release()


def is_awaited(harness):
    return bool(harness._dispatcher.jobs._copying)


async def start_map(engine, tasks, answers, count=4):
    async def run():
        async with engine.map(map(request, range(count))) as results:
            answers.extend([outputs async for outputs in results])

    tasks.start_soon(run)


@pytest.mark.both_loops
@pytest.mark.parametrize(
    "options", [{}, {"max_batch": None, "axes": {"n": (1, 1, 1)}}, {"graphs": 0}]
)
async def test_callers_who_overlap_are_staged_and_a_lone_one_is_not(
    harness, tmp_path, log, options
):
    engine = await load(harness, tmp_path, **options)
    before = staged(harness, log)
    check(0, await engine.infer(request(0)))
    assert staged(harness, log) == before
    for seed, outputs in enumerate(await gather(*[engine.infer(request(n)) for n in range(40)])):
        check(seed, outputs)
    assert staged(harness, log) > before
    assert not writes._unfinished


def test_so_are_threads(backend, tmp_path, log):
    with trt_async.open_blocking(log, backend=backend) as harness, ThreadPoolExecutor(8) as threads:
        engine = harness.load(save(tmp_path, MODEL), max_batch=4)
        for seed, outputs in enumerate(threads.map(engine.infer, map(request, range(200)))):
            check(seed, outputs)
        assert staged(harness._inner, log)
    assert harness.report().verdict == "passed"


@pytest.mark.both_loops
async def test_the_loop_launches_a_batch_once_its_rows_are_there(
    harness, tmp_path, hold, monkeypatch
):
    engine, answers, threads = await load(harness, tmp_path), [], []
    writing, launch = hold(), Instance.launch

    def recording(instance, job, *, on_worker):
        threads.append(on_worker)
        return launch(instance, job, on_worker=on_worker)

    monkeypatch.setattr(Instance, "launch", recording)
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, answers)
        await until(lambda: is_awaited(harness))
        await until(lambda: next(iter(harness._dispatcher.jobs._copying)).job.spent.copy)
        assert not threads
        writing.release()
    assert set(threads) == {False}
    for seed in range(4):
        check(seed, answers[seed])


@pytest.mark.both_loops
async def test_a_copy_that_takes_long_is_left_to_the_lanes_worker(
    harness, tmp_path, hold, monkeypatch
):
    engine, answers, writing = await load(harness, tmp_path), [], hold()
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, answers)
        await until(lambda: is_awaited(harness))
        monkeypatch.setattr(jobs, "PATIENCE", 0)
        await until(lambda: not is_awaited(harness))
        assert not answers
        writing.release()
    for seed in range(4):
        check(seed, answers[seed])


@pytest.mark.both_loops
async def test_a_close_does_not_depend_on_the_loop_that_waits_for_a_copy(harness, tmp_path, hold):
    engine, answers, writing = await load(harness, tmp_path), [], hold()
    closed = threading.Event()
    engine._served.closed.add_callback(closed.set)
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, answers)
        await until(lambda: engine.statistics().running == 4)
        harness._dispatcher.close(engine._served, drain=True)
        writing.release()
        assert closed.wait(30)
    for seed in range(4):
        check(seed, answers[seed])


@pytest.mark.both_loops
async def test_cancelled_requests_keep_their_inputs_and_blocks_until_the_copies_end(
    harness, tmp_path, hold
):
    """Four are in a batch, and the others in the queue."""
    engine, writing = await load(harness, tmp_path, lanes=1), hold()
    requests, pool = [request(seed) for seed in range(6)], harness._device.pool
    kept = [weakref.ref(inputs["x"]) for inputs in requests]
    with anyio.move_on_after(0.05):
        async with engine.map(requests) as results:
            await anext(results)
    del requests, results
    assert len(writing.held) == 2 * 6
    assert all(each() is not None for each in kept)
    assert pool.leased("inputs") > 6 * 2 * WORTH_STAGING
    assert engine.statistics().running  # Its batch has not read the blocks' old contents.
    writing.release()
    await until(lambda: not (pool.leased("inputs") or any(each() is not None for each in kept)))


async def test_a_backlog_takes_a_bounded_part_of_the_pool_and_a_trim_gives_that_back(
    backend, tmp_path, log
):
    def pinners():
        return [thread for thread in threading.enumerate() if thread.name.endswith("pinner")]

    async with trt_async.open_harness(log, backend=backend, pinned_limit=16 << 20) as harness:
        engine, pool = await load(harness, tmp_path, lanes=1), harness._device.pool
        before = staged(harness, log)
        async with engine.map(map(request, range(300))) as results:
            for seed in range(300):
                check(seed, await anext(results))
                assert pool.leased("inputs") <= 4.1 * (1 << 20)
        assert staged(harness, log) - before > 100
        assert pinners()
        await harness.trim()
        assert not pinners()
        assert harness.statistics().pinned_bytes < 4 << 20


async def test_an_input_that_is_unmapped_meanwhile_fails_alone(
    harness, tmp_path, hold, monkeypatch
):
    engine, writing, answers = await load(harness, tmp_path), hold(), []
    requests = [request(seed) for seed in range(4)]
    requests[1]["x"] = np.asarray(np.memmap(tmp_path / "x", "f", "w+", shape=(1, WIDTH)))
    async with engine.map(requests) as results, anyio.create_task_group() as tasks:

        async def read():
            for _ in requests:
                answers.extend(await gather(anext(results)))

        tasks.start_soon(read)
        await until(lambda: len(writing.held) == 2 * 4)
        os.truncate(tmp_path / "x", 0)
        writing.release()
        monkeypatch.setattr(jobs, "PATIENCE", 0)
    assert "an input could not be read" in str(answers[1])
    for seed in (0, 2, 3):
        check(seed, answers[seed])


async def test_slabs_for_sizes_that_no_longer_come_are_given_up():
    async with trt_async.open_harness(backend="dry-run", pinned_limit=64 << 20) as harness:
        pool, stager = harness._device.pool, harness._device.stager
        for size in np.geomspace(WORTH_STAGING, 4 << 20, 20).astype(int).tolist():
            stager._pin(size)
            assert pool.size <= 12 << 20
