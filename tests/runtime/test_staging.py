"""Large pageable inputs, which are copied into pinned memory in the background."""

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
from tests.support import gather, until
from trt_async.backends import writes
from trt_async.execution.instance import Instance
from trt_async.runtime import jobs

WIDTH = (1 << 16) + 1  # A row is then no multiple of 16 bytes.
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
    options = {"max_batch": 4, "lanes": 2, "audit": False} | options
    engine = await harness.load(save(folder, MODEL), **options)
    await engine.warmup()
    await anyio.to_thread.run_sync(engine._served.replica.worker.flush)  # It may occupy the driver.
    return engine


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """A map submits all that it may together, however slow the machine is."""
    monkeypatch.setattr("trt_async.runtime.map._TURN", 1000)


@pytest.fixture
def begun(monkeypatch):
    """The writes so far."""
    made, real = [], writes.Write
    monkeypatch.setattr(writes, "Write", lambda *given: made.append(real(*given)) or made[-1])
    return made


class HeldWrites:
    """A write begins only on ``release``."""

    def __init__(self, monkeypatch):
        self.held, self._real, self._released = [], writes._library(), threading.Event()
        slow = self._real._replace(begin=self._begin, error=self._error, suspend=self._suspend)
        monkeypatch.setattr(writes, "_library", lambda: slow)

    def _begin(self, *given):
        if self._released.is_set():
            return self._real.begin(*given)
        self.held.append(given)
        return 0

    def _error(self, control):
        return self._real.error(control) if self._released.is_set() else writes.errno.EINPROGRESS

    def _suspend(self, *arguments):
        self._released.wait()
        return self._real.suspend(*arguments)

    def release(self):
        while self.held:
            self._real.begin(*self.held.pop())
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
    return bool(harness._dispatcher.jobs.copying)


async def read_all(results, count, answers):
    for _ in range(count):
        answers.extend(await gather(anext(results)))


async def start_map(engine, tasks, answers, count=4):
    async def run():
        async with engine.map(map(request, range(count))) as results:
            answers.extend([outputs async for outputs in results])

    tasks.start_soon(run)


@pytest.mark.both_loops
@pytest.mark.parametrize("options", [{}, {"max_batch": 2}, {"graphs": 0}])
async def test_full_batches_are_copied_in_the_background_and_a_lone_request_is_not(
    harness, tmp_path, begun, options
):
    engine = await load(harness, tmp_path, **options)
    begun.clear()
    check(0, await engine.infer(request(0)))
    assert not begun
    for seed, outputs in enumerate(await gather(*[engine.infer(request(n)) for n in range(40)])):
        check(seed, outputs)
    assert begun
    assert not writes._unfinished


def test_so_are_those_of_threads(backend, tmp_path, log, begun):
    with trt_async.open_blocking(log, backend=backend) as harness, ThreadPoolExecutor(8) as threads:
        engine = harness.load(save(tmp_path, MODEL), max_batch=2)
        begun.clear()
        for seed, outputs in enumerate(threads.map(engine.infer, map(request, range(200)))):
            check(seed, outputs)
        assert begun
    assert harness.report().verdict == "passed"


@pytest.mark.parametrize("pinned", ["....", "x...", ".x..", "..xx", "x.x.", "...", "x..", "..x"])
async def test_pageable_rows_share_a_batch_with_pinned_and_spare_ones(harness, tmp_path, pinned):
    engine, requests = await load(harness, tmp_path), list(map(request, range(len(pinned))))
    for inputs, mark in zip(requests, pinned, strict=True):
        if mark == "x":
            inputs["x"], pageable = harness.empty((1, WIDTH)), inputs["x"]
            inputs["x"][...] = pageable
    async with engine.map(requests) as results:
        for seed in range(len(pinned)):
            check(seed, await anext(results))


@pytest.mark.both_loops
async def test_the_loop_launches_a_batch_once_its_rows_are_there(
    harness, tmp_path, hold, monkeypatch
):
    engine, answers, threads = await load(harness, tmp_path), [], []
    writing, launch = hold(), Instance.launch

    def recording(instance, job, *, on_worker):
        if launched := launch(instance, job, on_worker=on_worker):
            threads.append(on_worker)
        return launched

    monkeypatch.setattr(Instance, "launch", recording)
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, answers)
        await until(lambda: is_awaited(harness))
        await anyio.sleep(0.01)
        assert not threads
        writing.release()
    assert set(threads) == {False}
    for seed in range(4):
        check(seed, answers[seed])


@pytest.mark.both_loops
@pytest.mark.parametrize("by_map", [False, True])
async def test_a_request_that_arrives_launches_it_too_since_a_turn_can_be_long(
    harness, tmp_path, hold, begun, monkeypatch, by_map
):
    engine, answers, writing = await load(harness, tmp_path), [], hold()
    monkeypatch.setattr(harness._dispatcher._waiters, "keep_calling", lambda poll: True)
    monkeypatch.setattr(jobs, "POLL", -1)
    monkeypatch.setattr(jobs, "BRIEF", -1)
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, answers)
        await until(lambda: is_awaited(harness))
        writing.release()
        await until(lambda: all(write.is_done() for write in begun))
        await anyio.sleep(0.01)
        assert is_awaited(harness)
        if by_map:
            await start_map(engine, tasks, [], count=1)
        else:
            tasks.start_soon(engine.infer, request(0))
        await until(lambda: len(answers) == 4)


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


@pytest.mark.parametrize("by", ["the loop", "a map"])
async def test_an_interrupt_just_before_its_launch_leaves_no_batch_for_a_close_to_wait_for(
    dry, tmp_path, hold, begun, monkeypatch, by
):
    def interrupt(flight):
        raise KeyboardInterrupt

    engine, writing, dispatcher = await load(dry, tmp_path), hold(), dry._dispatcher
    monkeypatch.setattr(dispatcher._waiters, "keep_calling", lambda poll: True)
    async with anyio.create_task_group() as tasks:
        await start_map(engine, tasks, [])
        await until(lambda: is_awaited(dry))
        tasks.cancel_scope.cancel()
    writing.release()
    await until(lambda: all(write.is_done() for write in begun))
    monkeypatch.setattr(dispatcher.jobs, "start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dispatcher.poll() if by == "a map" else dispatcher.jobs._poll_on_loop()
    with anyio.fail_after(10):
        await engine.aclose()


@pytest.mark.both_loops
async def test_cancelled_requests_keep_their_inputs_and_their_lane_until_the_copies_end(
    harness, tmp_path, hold
):
    engine, writing = await load(harness, tmp_path, lanes=1), hold()
    requests = [request(seed) for seed in range(4)]
    kept = [weakref.ref(inputs["x"]) for inputs in requests]
    with anyio.move_on_after(0.05):
        async with engine.map(requests) as results:
            await anext(results)
    del requests, results
    assert len(writing.held) == 2
    assert all(each() is not None for each in kept)
    assert engine.statistics().running  # Its batch has not read the lane's old contents.
    writing.release()
    await until(lambda: not any(each() is not None for each in kept))


async def test_a_batch_that_fails_half_addressed_keeps_its_lane_until_its_copies_end(
    harness, tmp_path, hold
):
    engine, writing = await load(harness, tmp_path, lanes=1), hold()
    requests, answers = [request(seed) for seed in range(4)], []
    requests[1]["z"] = requests[1]["z"].copy()

    def reshaping():
        yield from requests[:3]
        requests[1]["z"].resize((1, 8), refcheck=False)
        yield requests[3]

    async with engine.map(reshaping()) as results, anyio.create_task_group() as tasks:
        tasks.start_soon(read_all, results, 4, answers)
        await until(lambda: writing.held)
        await anyio.sleep(0.05)
        assert engine.statistics().executions == 0
        writing.release()
    assert "has changed its" in str(answers[1])
    for seed in (0, 2, 3):
        check(seed, answers[seed])


async def test_a_cancelled_caller_may_unmap_its_input_while_that_is_being_copied(
    harness, tmp_path, hold
):
    """The first request starts alone, and the other four make a batch."""
    engine, writing, answers = await load(harness, tmp_path), hold(), {}
    requests, scopes = [request(seed) for seed in range(5)], [anyio.CancelScope() for _ in range(5)]
    requests[2]["x"] = np.asarray(np.memmap(tmp_path / "x", "f", "w+", shape=(1, WIDTH)))

    async def ask(seed):
        with scopes[seed]:
            answers[seed] = await engine.infer(requests[seed])

    async with anyio.create_task_group() as tasks:
        for seed in range(5):
            tasks.start_soon(ask, seed)
        await until(lambda: len(writing.held) == 2)
        scopes[2].cancel()
        await until(lambda: engine.statistics().cancelled)
        os.truncate(tmp_path / "x", 0)
        writing.release()
    assert engine.statistics().executions == 5  # The others ran again, since their copy had failed.
    for seed in (0, 1, 3, 4):
        check(seed, answers[seed])


async def test_buffers_that_a_lane_has_outgrown_keep_no_descriptors(dry, double):
    engine = await dry.load(double, {"x": ((1, 4), (1, 4), (1 << 20, 4))}, lanes=1)
    descriptors = []
    for count in np.geomspace(1 << 18, 1 << 20, 8).astype(int).tolist():
        await engine.infer({"x": np.ones((count, 4), "f")})
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[-1] <= descriptors[0]
