"""An audit beside everything else that can happen to a request or an engine."""

import contextlib
import gc
import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.audited import (
    RARE,
    TEXTS,
    answer_to,
    leaky,
    mixed,
    one_turn,
    rare_row,
    text,
    together,
    unmasked,
)
from tests.models import heavy, rows, save
from tests.support import gather, logged, until
from trt_async.events import Audited, Inferred, Mismatched, PagedOut
from trt_async.runtime.auditor import Auditor
from trt_async.scheduling import audits
from trt_async.testing import ForeignStream


@pytest.fixture
async def failing(log):
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        yield harness
    assert {finding.check for finding in harness.report().findings} == {"mismatch"}


@pytest.fixture
def held(monkeypatch):
    """In the block, each audit stops after its first run. It gives the audits that have."""
    run, stopped, resumed = Auditor._run, [], threading.Event()

    def stopping(auditor, *arguments):
        outputs = run(auditor, *arguments)
        stopped.append(None)
        resumed.wait()
        return outputs

    @contextlib.contextmanager
    def hold():
        monkeypatch.setattr(Auditor, "_run", stopping)
        try:
            yield stopped
        finally:
            resumed.set()

    return hold


def test_a_blocking_engine_is_audited(tmp_path):
    with trt_async.open_blocking(backend="dry-run", logger=False) as harness:
        engine = harness.load(leaky(tmp_path, "itself"), max_batch=8)
        assert_array_equal(engine.infer({"x": rare_row()})["y"], rare_row())
    assert harness.report().verdict == "failed"


async def test_no_batch_overtakes_the_first_audits(failing, tmp_path, held):
    engine = await failing.load(leaky(tmp_path), max_batch=4, lanes=6)
    await engine.warmup()

    async def ask(x):
        assert_array_equal((await engine.infer({"x": x}))["y"], x)

    async with anyio.create_task_group() as tasks:
        with held() as stopped:
            for x in mixed(25, rare=range(0, 25, 4)):  # The first is alone, and so is not audited.
                tasks.start_soon(ask, x)
            await until(lambda: len(stopped) >= 5 or engine.statistics().requests > 1)


async def test_tensors_on_the_gpu_are_audited_once_they_have_been_produced(failing, tmp_path):
    engine, inputs = await failing.load(leaky(tmp_path), max_batch=8), mixed(5)
    with ForeignStream(failing) as stream:
        async with anyio.create_task_group() as tasks:

            async def ask():
                answers = await together(engine, tensors, device_outputs=True)
                assert_array_equal([np.asarray(outputs["y"]) for outputs in answers], inputs)

            with stream.paused():
                tensors = [stream.produce(x) for x in inputs]
                tasks.start_soon(ask)
                await until(lambda: engine.statistics().running)
                await anyio.sleep(0.02)  # An audit that did not wait would now have read zeros.
        tensors.clear()


async def test_large_rows_are_audited_with_no_room_in_the_pinned_pool(log, tmp_path):
    path, inputs = save(tmp_path, WIDE, rare=np.float32(RARE)), np.ones((4, 1, 1 << 15), "f")
    inputs[3] = RARE
    async with trt_async.open_harness(log, backend="dry-run", pinned_limit=4096) as harness:
        engine = await harness.load(path, max_batch=4, axes={"w": (1, 1 << 15, 1 << 15)})
        assert_array_equal((await together(engine, inputs))[0]["y"], inputs[0])


async def test_pinned_inputs_are_audited(failing, tmp_path):
    engine = await failing.load(leaky(tmp_path), max_batch=8)
    (inputs := failing.empty((5, 1, 4)))[:] = mixed(5)
    assert_array_equal([outputs["y"] for outputs in await together(engine, inputs)], inputs)


@pytest.mark.parametrize("on_gpu", [False, True])
async def test_a_split_request_is_answered_with_no_padding(failing, tmp_path, on_gpu):
    engine = await failing.load(unmasked(tmp_path), max_batch=4, **TEXTS)
    await engine.warmup()
    texts = [text(5, n % 5) + 100 * (text(5, n % 5) < 100) * n for n in range(5)] * 3
    x = np.concatenate(texts)
    with ForeignStream(failing) as stream:
        outputs = await engine.infer(
            {"x": stream.produce(x) if on_gpu else x}, device_outputs=on_gpu
        )
        assert np.asarray(outputs["y"]).tolist() == [answer_to(each)[0] for each in texts]
        assert_array_equal(outputs.pop("each"), x)
        outputs.clear()


async def test_after_a_mismatch_each_request_runs_in_its_own_shape(failing, log, tmp_path):
    engine = await failing.load(unmasked(tmp_path), max_batch=4, lanes=1, **TEXTS)
    inputs = [np.concatenate([text(5, 0)] * 3), text(5), text(6)] * 8
    await together(engine, inputs)
    shapes = {event.requests: event.shapes["x"] for event in logged(failing, log, Inferred)}
    assert shapes == {(n,): x.shape for n, x in enumerate(inputs, 1)}
    await until(
        lambda: len(engine._served.instances[engine._schedule.instances.open[0]].replays) > 3
    )


async def test_spare_rows_remain_where_the_model_takes_no_fewer(failing, log, tmp_path):
    axes = {"n": (2, 4, 4), "t": (1, 8, 32)}
    engine = await failing.load(unmasked(tmp_path), max_batch=4, **TEXTS | {"axes": axes})
    assert (await engine.infer({"x": text(5, 0)}))["y"].tolist() == answer_to(text(5, 0))
    assert logged(failing, log, Inferred)[0].shapes["x"] == (2, 5)


@pytest.mark.both_loops
async def test_a_caller_that_is_cancelled_in_an_audit_may_change_its_inputs(dry, log, double, held):
    engine, x = await dry.load(double, max_batch=4), rows(1)
    with held() as stopped:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.infer, {"x": x})
            await until(lambda: stopped)
            tasks.cancel_scope.cancel()
        x += 5
    assert_array_equal((await engine.infer({"x": x}))["y"], 2 * x)
    await until(lambda: not engine.statistics().running)
    assert [event.excused for event in logged(dry, log, Audited)] == [0, 0]
    assert engine.statistics().cancelled == 1


@pytest.mark.both_loops
async def test_a_request_behind_an_audit_expires_and_one_in_it_does_not(dry, double, held):
    engine = await dry.load(double, max_batch=4, lanes=1)
    async with anyio.create_task_group() as tasks:
        with held() as stopped:
            tasks.start_soon(lambda: engine.infer({"x": rows(1)}, timeout=0))
            await until(lambda: stopped)
            with pytest.raises(trt_async.Expired):
                await engine.infer({"x": rows(1)}, timeout=0.01)
    assert (engine.statistics().requests, engine.statistics().expired) == (1, 1)


@pytest.mark.both_loops
@pytest.mark.parametrize("drain", [True, False])
async def test_an_engine_that_closes_in_an_audit_gives_no_wrong_answer(
    failing, tmp_path, held, drain
):
    engine, inputs, answers = await failing.load(leaky(tmp_path), max_batch=4), mixed(4), []

    async def ask():
        async with engine.map({"x": x} for x in inputs) as results:
            for _ in inputs:
                answers.extend(await gather(anext(results)))

    async with anyio.create_task_group() as tasks:
        with one_turn(), held() as stopped:
            tasks.start_soon(ask)
            await until(lambda: stopped)
            tasks.start_soon(lambda: engine._close(drain=drain))
            await until(lambda: not engine.ready)
    right = 4 if drain else 1
    assert_array_equal([outputs["y"] for outputs in answers[:right]], inputs[:right])
    assert [type(error) for error in answers[right:]] == [trt_async.Closed] * (4 - right)


@pytest.mark.both_loops
async def test_a_fault_in_an_audit_is_its_callers(log, double, held):
    async with trt_async.open_harness(log, backend="dry-run", logger=False) as harness:
        engine = await harness.load(double, max_batch=4)

        async def ask():
            with pytest.raises(trt_async.DeviceFault, match="planted"):
                await engine.infer({"x": rows(1)})

        async with anyio.create_task_group() as tasks:
            with held() as stopped:
                tasks.start_soon(ask)
                await until(lambda: stopped)
                harness._device.backend.memory.fail("planted")
        assert not harness.healthy
    assert harness.report().runs[0].gates["answers"].verdict == "not-applicable"


@pytest.mark.both_loops
async def test_weights_stay_on_the_gpu_until_an_audit_is_over(log, tmp_path, held):
    async with trt_async.open_harness(log, backend="dry-run", memory_limit=12 << 20) as harness:
        paths = [heavy(tmp_path, number, 8 << 20) for number in (1, 2)]
        other, engine = [await harness.load(path, max_batch=4, lanes=1) for path in paths]
        before = len(logged(harness, log, PagedOut))
        async with anyio.create_task_group() as tasks:
            with held() as stopped:
                tasks.start_soon(engine.infer, {"x": rows(1)})
                await until(lambda: stopped)
                tasks.start_soon(other.infer, {"x": rows(1)})
                await until(lambda: other.statistics().queued)
                assert len(logged(harness, log, PagedOut)) == before
        assert other.statistics().page_ins == 1
    assert harness.report().runs[0].gates["answers"].passed
    assert harness.report().verdict == "passed"


async def test_weights_are_copied_again_after_an_audit_with_no_graph(log, tmp_path):
    body = "m (float[n, t] x) => (float[n, t] y) { b = Gather(w, first)  y = Add(x, b) }"
    path = save(tmp_path, body, w=np.zeros(2 << 20, "f"), first=np.array([0]))
    async with trt_async.open_harness(log, backend="dry-run", memory_limit=12 << 20) as harness:
        engine = await harness.load(path, max_batch=2, lanes=1, graphs=1, **TEXTS)
        other = await harness.load(heavy(tmp_path, 1, 8 << 20), max_batch=4, lanes=1)
        for _ in range(2):
            await engine.infer({"x": np.ones((2, 20), "f")})
            await other.infer({"x": rows(1)})
        assert (engine.statistics().replays, engine.statistics().page_ins) == (2, 2)
    assert harness.report().verdict == "passed"


async def test_a_bad_request_in_an_audit_fails_alone(dry, log, tmp_path):
    body = "m (int64[n, 1] x) => (float[n, 1] y) { y = Gather(table, x) }"
    engine = await dry.load(save(tmp_path, body, table=np.arange(9, dtype="f")), max_batch=4)
    answers = await gather(*(engine.infer({"x": np.array([[n]])}) for n in (1, 2, 99, 3)))
    assert isinstance(answers.pop(2), trt_async.InferenceError)
    assert [outputs["y"].item() for outputs in answers] == [1, 2, 3]


async def test_a_model_may_refuse_the_audits_own_neighbours(dry, log, tmp_path):
    body = """m (int64[n, 1] x) => (float[n, 1] y) { hit = Equal(x, bad)  far = Where(hit, big, x)
        y = Gather(table, far) }"""
    numbers = {"bad": np.array(400), "big": np.array(10**6), "table": np.arange(999, dtype="f")}
    engine = await dry.load(save(tmp_path, body, **numbers), max_batch=4)
    assert (await engine.infer({"x": np.array([[800]])}))["y"].item() == 800
    assert not logged(dry, log, Mismatched)
    assert engine.statistics().executions == 1


@pytest.mark.parametrize("width", [4, 1 << 15, 1 << 18])  # Staged, handed over, by copy engine.
async def test_rows_of_any_size_are_audited_with_their_settings(failing, tmp_path, width):
    body = f"""m (float[n, {width}] x, float gain) => (float[n, {width}] y) {{
        hit = Equal(x, rare)  hits = Cast <to = 1> (hit)  flag = ReduceMax(hits)
        scaled = Mul(x, gain)  y = Add(scaled, flag) }}"""
    engine = await failing.load(save(tmp_path, body, rare=np.float32(777)), max_batch=8)
    values = [1, 2, 777, 4, 5, 6, 7, 8] * 3
    requests = [{"x": np.full((1, width), n, "f"), "gain": np.float32(2)} for n in values]
    with one_turn():
        async with engine.map(requests) as results:
            answers = [np.unique(outputs["y"]).item() async for outputs in results]
    assert answers == [2 * n + (n == 777) for n in values]


WIDE = """m (float[n, w] x) => (float[n, w] y) { hit = Equal(x, rare)  hits = Cast <to = 1> (hit)
    flag = ReduceMax(hits)  y = Add(x, flag) }"""


async def test_a_new_shape_gets_no_wrong_answer_after_hundreds_of_others(failing, tmp_path):
    path = save(tmp_path, WIDE, rare=np.float32(RARE))
    engine = await failing.load(path, max_batch=2, axes={"w": (1, 4, 400)}, graphs=0, lanes=1)
    for width in [5, 6, 7] * 3 + list(range(8, 300)):
        await together(engine, np.ones((2, 1, width), "f"))
    assert_array_equal((await together(engine, mixed(2, rare=[1])))[0]["y"], rows(1))


async def test_a_shape_that_comes_back_has_had_its_first_audits(dry, log, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_async.runtime.admission._REMEMBERED_FORMS", 1)
    path = save(tmp_path, WIDE, rare=np.float32(RARE))
    engine = await dry.load(path, max_batch=2, axes={"w": (1, 4, 400)}, graphs=0, lanes=1)
    for width in [5, 6, 7] * (audits.FIRST + 1):
        await together(engine, np.ones((2, 1, width), "f"))
        gc.collect()
    assert len(logged(dry, log, Audited)) == 3 * audits.FIRST
