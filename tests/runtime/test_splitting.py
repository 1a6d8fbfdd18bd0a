"""A request with more rows than ``max_batch`` is split, and its outputs are joined."""

import anyio
import numpy as np
import pytest

from tests.models import rows, save
from tests.support import gather, logged, settled, until
from trt_async import Closed, InferenceError, LengthBuckets
from trt_async.events import Inferred

IDENTITY = "same (float[n, 4] x) => (float[n, 4] y) { y = Identity(x) }"
WIDE = "wide (float[n, 100000] x) => (float[n, 1] y) { y = ReduceMax(x, axes) }"


@pytest.mark.parametrize("device_outputs", [False, True])
@pytest.mark.parametrize("device_inputs", [False, True])
@pytest.mark.both_loops
async def test_any_number_of_rows_is_right_beside_other_requests(
    harness, double, tmp_path, device_inputs, device_outputs
):
    engine = await harness.load(double, max_batch=6, lanes=3)
    upload = await harness.load(
        save(tmp_path, IDENTITY), {"x": ((1, 4), (1, 4), (500, 4))}, lanes=1
    )

    async def ask(seed):
        x = given = rows([1, 6, 7, 2, 12, 333, 13][seed % 7], seed)
        if device_inputs:
            given = (await upload.infer({"x": x}, device_outputs=True))["y"]
        y = (await engine.infer({"x": given}, device_outputs=device_outputs))["y"]
        np.testing.assert_array_equal(np.asarray(y), x + x, strict=True)

    for _ in range(2):
        assert await gather(*map(ask, range(14))) == [None] * 14
        await settled(engine)
    assert engine.statistics().requests == 28
    assert engine.statistics().replays


async def test_device_memory_does_not_grow_with_the_rows(harness, double):
    engine = await harness.load(double, max_batch=64)
    await engine.warmup({"x": (1, 4)})
    before, x = harness.statistics().live_bytes, rows(64 * 200 + 3)
    peak = harness.report().runs[0].peak_bytes
    np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x + x)
    assert (harness.statistics().live_bytes, harness.report().runs[0].peak_bytes) == (before, peak)
    assert engine.statistics().executions in (
        201,
        202,
    )  # The last three rows may go apart.


async def test_large_requests_that_are_copied_in_the_background_keep_their_own_rows(
    harness, tmp_path
):
    engine = await harness.load(save(tmp_path, WIDE, axes=np.array([1])), max_batch=16, lanes=2)
    await engine.warmup({"x": (1, 100_000)})

    async def ask(seed):
        x = np.zeros(([1, 50, 3][seed % 3], 100_000), "f")
        x[:, seed] = 1000 * seed + np.arange(len(x))
        await anyio.sleep(seed // 6 / 500)
        y = (await engine.infer({"x": x}, priority=int(seed % 3 == 1)))["y"]
        np.testing.assert_array_equal(y[:, 0], x[:, seed])

    assert await gather(*map(ask, range(18))) == [None] * 18


async def test_parts_are_padded_to_a_length_and_to_the_fewest_rows(harness, tmp_path):
    model = save(tmp_path, "m (float[n, t] x) => (float[n, t] y) { y = Neg(x) }")
    lengths = LengthBuckets(1, (8,), {"x": 0})
    engine = await harness.load(model, {"x": ((3, 1), (4, 8), (4, 8))}, 4, lengths=lengths)
    x = np.arange(45, dtype="f").reshape(9, 5)
    np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], -x, strict=True)


@pytest.mark.both_loops
async def test_an_urgent_request_runs_between_the_parts(dry, double, paused, log):
    engine = await dry.load(double, max_batch=4, lanes=1, graphs=0)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(lambda: engine.infer({"x": rows(12)}, priority=1, timeout=0.01))
            await until(lambda: engine.statistics().running)
            tasks.start_soon(engine.infer, {"x": rows(1)})
            await anyio.sleep(0.03)  # A request that has started is past expiring.
    events = [(event.requests, event.others) for event in logged(dry, log, Inferred)]
    assert events == [((), (1,)), ((2,), ()), ((), (1,)), ((1,), ())]


@pytest.mark.both_loops
async def test_a_request_under_way_is_finished_when_its_engine_closes(dry, double, paused):
    engine, x, answers = await dry.load(double, max_batch=4, lanes=1), rows(101), []

    async def ask():
        answers.extend(await gather(engine.infer({"x": x})))

    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(ask)
            await until(lambda: engine.statistics().running)
            tasks.start_soon(engine.aclose)
            await until(lambda: not engine.ready)
            with pytest.raises(Closed):
                await engine.infer({"x": x})
    np.testing.assert_array_equal(answers[0]["y"], x + x)


async def test_one_bad_part_fails_its_request_once_and_no_other(dry, tmp_path):
    text = "look (int64[n] i) => (float[n] y) { y = Gather(table, i) }"
    engine = await dry.load(save(tmp_path, text, table=np.arange(10, dtype="f")), max_batch=4)
    good = np.arange(1001) % 10
    bad = np.where(np.arange(1001) == 9, 99, good)
    failed, answered = await gather(engine.infer({"i": bad}), engine.infer({"i": good}))
    assert type(failed) is InferenceError
    np.testing.assert_array_equal(answered["y"], good)
    counts = dry.report().requests
    assert (counts.answered, counts.failed) == (1, 1)
    assert engine.statistics().executions < 400  # The rest of the bad one never ran.


@pytest.mark.both_loops
async def test_cancelling_drops_the_parts_that_have_not_started(dry, double, paused):
    engine = await dry.load(double, max_batch=4, lanes=1)
    with paused(), anyio.move_on_after(0.01):
        await engine.infer({"x": rows(400)})
    await engine.aclose()
    assert (engine.statistics().executions, engine.statistics().cancelled) == (1, 1)
