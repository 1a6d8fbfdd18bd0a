import contextlib
import json
from functools import partial

import anyio
import pytest

import trt_async
from tests import models
from trt_async.owners import AllocatorOwner
from trt_async.testing import fault_sweep

X = {"x": models.rows(2)}


@pytest.fixture
def load(double):
    return partial(trt_async.Harness.load, model=double, shapes=models.ROWS)


@pytest.fixture
def serve(load):
    async def serve(harness):
        async with await load(harness) as engine:
            await engine.infer(X)

    return serve


def outcomes(sweep):
    return {trial.outcome for trial in sweep.trials}


@pytest.mark.both_loops
async def test_a_sound_function_raises_cleanly_with_every_ledger_balanced(backend, serve):
    sweep = await fault_sweep(serve, backend=backend)
    assert (sweep.passed, sweep.balanced, outcomes(sweep)) == (True, True, {"raised"}), str(sweep)
    assert [trial.nth for trial in sweep.trials] == list(range(1, len(sweep.trials) + 1))
    assert {"scratch", "inputs", "output y"} <= {trial.refused.origin for trial in sweep.trials}
    assert all(trial.detail.startswith("OutOfMemory") for trial in sweep.trials)
    assert json.loads(sweep.to_json())["backend"] == backend


async def test_what_the_harness_absorbs_is_not_blamed_on_the_function(backend, load):
    async def warm(harness):
        engine = await load(harness, lanes=2)
        await engine.warmup(X)
        await engine.infer(X)

    sweep = await fault_sweep(warm, backend=backend)
    assert (sweep.passed, sweep.balanced) == (True, True), str(sweep)
    absorbed = {trial.detail for trial in sweep.trials if trial.outcome == "absorbed"}
    assert absorbed == {"the engine did without a lane", "the engine did without a graph"}


@pytest.mark.both_loops
async def test_errors_from_a_task_group_are_clean(load):
    async def many(harness):
        engine = await load(harness, max_batch=4)
        async with anyio.create_task_group() as tasks:
            for _ in range(6):
                tasks.start_soon(engine.infer, X)

    sweep = await fault_sweep(many)
    assert (sweep.passed, sweep.balanced) == (True, True), str(sweep)


async def test_a_function_that_tries_again_has_recovered(serve):
    async def persistent(harness):
        try:
            await serve(harness)
        except trt_async.OutOfMemory:
            await serve(harness)

    assert outcomes(await fault_sweep(persistent)) == {"recovered"}


async def test_a_function_that_swallows_the_failure_is_reported(serve):
    async def quiet(harness):
        with contextlib.suppress(trt_async.Error):
            await serve(harness)

    sweep = await fault_sweep(quiet)
    assert (sweep.passed, outcomes(sweep)) == (False, {"swallowed"})
    assert "phase load): swallowed: it returned after 0 of 1 loads" in str(sweep)


async def test_a_function_that_crashes_is_reported_with_its_traceback(load):
    async def careless(harness):
        engine = None
        try:
            engine = await load(harness)
            await engine.infer(X)
        finally:
            await engine.aclose()

    sweep = await fault_sweep(careless)
    assert outcomes(sweep) == {"crashed", "raised"}
    assert {trial.refused.phase for trial in sweep.problems} == {"load", "lane"}
    assert sweep.problems[0].detail.startswith("AttributeError: 'NoneType'")
    assert "await engine.aclose()" in sweep.problems[0].traceback


@pytest.mark.both_loops
async def test_a_function_that_hangs_is_cancelled_and_reported(serve):
    async def stuck(harness):
        try:
            await serve(harness)
        except trt_async.OutOfMemory as error:
            if "scratch" not in str(error):
                raise
            await anyio.sleep_forever()

    sweep = await fault_sweep(stuck, patience=2)
    assert [(t.outcome, t.refused.origin) for t in sweep.problems] == [("hung", "scratch")]
    assert sweep.balanced


@pytest.mark.both_loops
async def test_an_engine_that_only_success_closes_is_a_leak(load):
    async def forgetful(harness):
        engine = await load(harness)
        await engine.infer(X)
        await engine.aclose()

    sweep = await fault_sweep(forgetful)
    assert {(t.outcome, t.refused.phase) for t in sweep.problems} == {("leaked", "infer")}


@pytest.mark.parametrize("hoards", [False, True])
async def test_outputs_are_a_leak_only_if_a_failure_leaves_them_held(load, hoards):
    hoard = []

    async def pipeline(harness):
        engine = await load(harness)
        first = await engine.infer(X, device_outputs=True)
        if hoards:
            hoard.append(first)
        await engine.infer({"x": first["y"]}, device_outputs=True)
        hoard.clear()

    sweep = await fault_sweep(pipeline)
    assert [(t.outcome, t.balanced) for t in sweep.problems] == [("leaked", False)] * hoards
    assert sweep.balanced != hoards


async def test_a_leak_in_the_ledger_is_reported(load, monkeypatch):
    async def withholding(harness):
        monkeypatch.undo()
        try:
            await (await load(harness)).infer(X)
        except trt_async.OutOfMemory:
            monkeypatch.setattr(AllocatorOwner, "give_back", lambda *arguments: None)
            raise

    sweep = await fault_sweep(withholding)
    assert {(trial.outcome, trial.balanced) for trial in sweep.problems} == {("leaked", False)}


async def test_an_allocation_that_is_not_made_again_is_unreached(serve):
    calls = []

    async def only_once(harness):
        calls.append(None)
        if len(calls) == 1:
            await serve(harness)

    assert outcomes(await fault_sweep(only_once)) == {"unreached"}


async def test_a_function_that_fails_with_no_fault_raises_its_own_error():
    async def broken(harness):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fault_sweep(broken)


async def test_a_sweep_that_could_show_nothing_is_refused(serve):
    for function, options, message in [
        (lambda harness: anyio.sleep(0), {}, "makes 0 allocations"),
        (lambda harness: anyio.sleep_forever(), {"patience": 0.01}, "more than patience"),
        (serve, {"max_runs": 2}, "max_runs=2"),
        (serve, {"patience": 0}, "positive"),
        (serve, {"on_allocate": bool}, "sets on_allocate itself"),
    ]:
        with pytest.raises(trt_async.InvalidInput, match=message):
            await fault_sweep(function, **options)
