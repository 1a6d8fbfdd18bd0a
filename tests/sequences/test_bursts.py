"""A batch that generates: its steps are read as they come, and it may end after any burst."""

import random
import threading

import anyio
import pytest

from tests.sequences.generators import FED, FIXED, GENERATORS, MASKED, PRIME, UNMASKED, first_step
from tests.support import until
from trt_async import Closed, InferenceError, InvalidInput
from trt_async._worker import janitor
from trt_async.execution import feedback
from trt_async.execution.bursts import Bursts, LaterSteps
from trt_async.execution.instance import Instance
from trt_async.runtime.steps import Stepping
from trt_async.scheduling import steps as pacing
from trt_async.scheduling.scheduler import Scheduler

BURST = 3


@pytest.fixture(autouse=True)
def _however_slow_the_host_is(monkeypatch):
    monkeypatch.setattr(pacing, "LONGEST", 1e6)
    monkeypatch.setattr(feedback, "burst_of", lambda bucket, sequences: BURST)


@pytest.fixture
def after_first_burst(monkeypatch):
    """Have the lane's worker call this before it waits for any later burst."""

    def install(function):
        def wait(bursts):
            if bursts._given:
                function()
            original(bursts)

        original = Bursts.wait
        monkeypatch.setattr(Bursts, "wait", wait)

    return install


async def read(generation, count):
    return [(await anext(generation))["next"].item() for _ in range(count)]


async def loaded(model, harness, folder, **options):
    engine = await model.load(harness, folder, **options)
    await engine.warmup()
    return engine


@pytest.mark.both_loops
async def test_steps_are_read_while_their_batch_goes_on(dry, tmp_path, after_first_burst):
    engine, released = await loaded(FIXED, dry, tmp_path), threading.Event()
    after_first_burst(released.wait)
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=40)
        try:
            got = await read(generation, 2 + BURST)
            assert (engine.statistics().executions, sequence.steps) == (1, 2 + BURST)
        finally:
            released.set()
        assert got + await read(generation, 38 - BURST) == FIXED.tokens([1], 40)
    assert engine.statistics().executions == 2


@pytest.mark.parametrize(
    "model", [m for m in GENERATORS if m is not UNMASKED], ids=lambda m: m.name
)
@pytest.mark.parametrize("burst", [1, BURST])
async def test_a_batch_may_end_after_any_burst(harness, tmp_path, monkeypatch, model, burst):
    engine, chance = await loaded(model, harness, tmp_path, max_batch=8), random.Random(burst)
    monkeypatch.setattr(feedback, "burst_of", lambda bucket, sequences: burst)
    monkeypatch.setattr(Scheduler, "may_go_on", lambda *arguments: chance.random() < 0.7)

    async def caller(seed, steps):
        prompt, got = [seed] * (1 + seed % 3), []
        async with engine.sequence(model.initial(seed)) as sequence:
            async for outputs in sequence.generate(first_step(prompt), **FED, steps=steps):
                got.append(outputs["next"].item())
                outputs["next"][...] = 0
                length = 0 if model is FIXED else len(prompt) + len(got) - 1
                assert (sequence.steps, sequence.length) == (len(got), length)
            last = await sequence.infer(first_step(got[-1:], len(prompt) + steps - 1))
        assert [*got, last["next"].item()] == model.tokens(prompt, steps + 1, seed)

    async with anyio.create_task_group() as tasks:
        for seed, steps in enumerate([90, 89, 70, 41, 23]):
            tasks.start_soon(caller, seed, steps)
    assert max(engine.statistics().batches) > 1


async def test_no_request_follows_past_the_longest_past_that_its_shape_may_have(dry, tmp_path):
    def profile(added, past):
        step = ((1, added),) * 3
        pasts, masks = (((1, more), (1, 8 + more), (1, past + more)) for more in (0, added))
        return {"ids": step, "at": step, "past": pasts, "mask": masks}

    shapes = [profile(1, 20), profile(2, 90)]
    engine = await dry.load(MASKED.save(tmp_path), shapes, state={"past": "present"}, mask="mask")
    await engine.warmup(first_step([1]))
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=40)
        assert await read(generation, 21) == MASKED.tokens([1], 21)
        with pytest.raises(InvalidInput, match="at most 20 positions"):
            await anext(generation)


async def test_an_input_on_the_device_is_borrowed_anew_for_each_request(dry, tmp_path, monkeypatch):
    def place(*arguments):
        submitted.append(None)
        return original(*arguments)

    engine, submitted, original = await loaded(FIXED, dry, tmp_path), [], Stepping.place
    async with engine.sequence() as sequence:
        nine = (await sequence.infer(first_step([3]), device_outputs=True))["next"]
    monkeypatch.setattr(Stepping, "place", place)
    monkeypatch.setattr(Scheduler, "may_go_on", lambda *arguments: False)
    total, tokens = 0, [1]
    for _ in range(30):
        total += (tokens[-1] + 9) ** 2
        tokens.append(total % PRIME)
    async with engine.sequence() as sequence:
        inputs = first_step([1]) | {"at": nine}
        generation = sequence.generate(inputs, feedback={"ids": "next"}, steps=30)
        assert await read(generation, 30) == tokens[1:]
    assert 2 < len(submitted) == engine.statistics().requests - 1 < 30


@pytest.mark.parametrize("how", ["steps", "bytes"])
async def test_it_goes_on_unread_for_a_window_and_no_further(dry, tmp_path, monkeypatch, how):
    def place(*arguments):
        submitted.append(None)
        return original(*arguments)

    engine = await loaded(FIXED, dry, tmp_path, max_batch=1)  # So its table has one size.
    submitted, original = [], Stepping.place
    monkeypatch.setattr(Stepping, "place", place)
    monkeypatch.setattr(Scheduler, "may_go_on", lambda *arguments: False)
    window = 2 * pacing.MOST_STEPS
    if how == "bytes":  # A step has 12 columns, a position and two outputs.
        monkeypatch.setattr(feedback, "LATER_BYTES", 9 * (8 * 12 + 20))
        window = 20
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=10**9)
        got = await read(generation, 1)
        await until(lambda: not engine.statistics().running)
        assert window - 2 * (1 + BURST) < len(generation._unread) < window
        assert len(submitted) == 2 < engine.statistics().requests
        assert got + await read(generation, 99) == FIXED.tokens([1], 100)


@pytest.mark.both_loops
async def test_a_reader_that_is_behind_lets_other_tasks_run(dry, tmp_path):
    engine = await loaded(FIXED, dry, tmp_path)
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=10**9)
        await read(generation, 1)
        await until(lambda: not engine.statistics().running)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await read(generation, pacing.MOST_STEPS)
        assert scope.cancelled_caught


@pytest.mark.both_loops
async def test_a_stop_cancels_nothing_and_leaves_nothing_running(dry, tmp_path):
    engine, expected = await loaded(FIXED, dry, tmp_path), FIXED.tokens([1], 9)
    async with engine.sequence() as sequence:
        stop = {"next": expected[-1:]}
        generation = sequence.generate(first_step([1]), **FED, steps=10**9, stop=stop)
        assert [outputs["next"].item() async for outputs in generation] == expected
        statistics = engine.statistics()
    assert (statistics.cancelled, statistics.running, statistics.queued) == (0, 0, 0)


@pytest.mark.both_loops
async def test_a_stop_does_not_wait_for_a_request_that_cannot_start(dry, tmp_path, monkeypatch):
    def may_go_on(scheduler, batch, now):
        scheduler.engines[batch.engine].recovery.paused = True
        return False

    engine, expected = await loaded(FIXED, dry, tmp_path), FIXED.tokens([1], 3)
    monkeypatch.setattr(Scheduler, "may_go_on", may_go_on)
    stop = {"next": expected[-1:]}
    generation = engine.sequence().generate(first_step([1]), **FED, steps=10**9, stop=stop)
    try:
        await read(generation, 1)
        await until(lambda: engine.statistics().executions == 2)
        with anyio.fail_after(10):
            assert [outputs["next"].item() async for outputs in generation] == expected[1:]
        assert engine.statistics().queued == 1
    finally:
        engine._served.schedule.recovery.paused = False
    await engine.aclose()
    assert (engine.statistics().cancelled, engine.statistics().failed) == (0, 0)


async def test_a_failure_comes_after_the_steps_before_it(dry, tmp_path, after_first_burst):
    def fail():
        raise InferenceError("it broke")

    engine = await loaded(FIXED, dry, tmp_path)
    after_first_burst(fail)
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=40)
        got = await read(generation, 1)
        await until(lambda: engine.statistics().failed)
        assert got + await read(generation, 1 + BURST) == FIXED.tokens([1], 2 + BURST)
        with pytest.raises(InferenceError, match="it broke"):
            await anext(generation)
        assert sequence.closed


@pytest.mark.both_loops
async def test_a_drain_does_not_wait_for_all_of_its_steps(dry, tmp_path):
    async def reader():
        async for outputs in sequence.generate(first_step([1]), **FED, steps=10**9):
            got.append(outputs["next"].item())

    async def close():
        await until(lambda: len(got) > 5)
        await engine.aclose()

    engine, got = await loaded(FIXED, dry, tmp_path), []
    sequence = engine.sequence()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close)
        with pytest.raises(Closed):
            await reader()
    assert got[:100] == FIXED.tokens([1], min(len(got), 100))


@pytest.mark.both_loops
@pytest.mark.parametrize("how", ["close", "leave"])
async def test_its_end_cancels_a_request_that_its_reader_has_not_got_to(
    dry, tmp_path, monkeypatch, how
):
    def begin(later, job, *arguments):
        if job.parts[0][0].step > 2:
            reached.set()
            released.wait()
        return original(later, job, *arguments)

    engine, original = await loaded(FIXED, dry, tmp_path), LaterSteps.begin
    reached, released = threading.Event(), threading.Event()
    monkeypatch.setattr(Scheduler, "may_go_on", lambda *arguments: False)
    monkeypatch.setattr(LaterSteps, "begin", begin)
    sequence = engine.sequence()
    generation = sequence.generate(first_step([1]), **FED, steps=10**9)
    try:
        await read(generation, 1)
        await until(reached.is_set)
        sequence.close() if how == "close" else await generation.aclose()
        await anyio.to_thread.run_sync(janitor().flush)
        assert engine.statistics().cancelled == 1
    finally:
        released.set()
    await until(lambda: not engine.statistics().running)
    assert engine.statistics().executions == 3


async def test_no_burst_is_queued_once_a_teardown_has_stopped_waiting(dry, tmp_path, monkeypatch):
    """After an interrupt, that can happen between a job's launch and its bursts."""

    def launch(instance, job, *, on_worker):
        if (launched := original(instance, job, on_worker=on_worker)) and job.steps > 1:
            instance._is_open = False
        return launched

    engine, original = await loaded(FIXED, dry, tmp_path), Instance.launch
    monkeypatch.setattr(Instance, "launch", launch)
    generation = engine.sequence().generate(first_step([1]), **FED, steps=40)
    await read(generation, 1)
    with pytest.raises(Closed, match="torn down"):
        await anext(generation)
