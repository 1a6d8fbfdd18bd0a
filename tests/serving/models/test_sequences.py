"""Sequences by their correlation ids."""

from functools import partial

import anyio
import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.models.support import (
    FLOAT,
    SUM,
    ask,
    declared,
    engine_of,
    serving,
    spec_of,
    step,
)
from tests.support import gather, until
from trt_async import InferenceError, InvalidInput, Overloaded
from trt_async.serving.interface import Inference
from trt_async.serving.models import of_engines
from trt_async.serving.models.spec import Control, ImplicitState, SequenceBatching, WarmupSample

HOUR = 3600 * 10**6
NOT_OPEN = r"^model 'm': sequence .* START flag"


def summing(folder, idle=HOUR, initial=None, **fields):
    state = ImplicitState("before", "after", FLOAT, (4,), initial)
    batching = SequenceBatching(idle, states=(state,))
    return spec_of(folder, SUM, joined=True, sequence_batching=batching, **fields)


async def test_sequences_keep_their_own_state_on_their_own_replicas(dry, tmp_path):
    spec = summing(tmp_path, initial=np.full(4, 100, "f"), warm_lanes=True)
    async with (
        trt_async.open_harness(backend="dry-run") as other,
        serving([dry, other], spec) as served,
    ):
        assert (list(served.find("m").inputs), list(served.find("m").outputs)) == (["x"], ["y"])
        keys = {1: 1, "1": 2, 2**64 - 1: 3, "other": 4}
        for turn, flags in enumerate(["start", "", "end"], 1):
            answers = await gather(*(step(served, key, flags, x) for key, x in keys.items()))
            assert answers == [100 + turn * x for x in keys.values()]
        for statistics in (engine_of(each).statistics() for each in (dry, other)):
            assert (statistics.requests, statistics.sequences) == (6, 0)


@pytest.mark.both_loops
async def test_steps_that_do_not_wait_for_answers_run_in_order(dry, tmp_path, paused):
    flags = ["start", "", "end", "", "start", "", "start", "end", "start end"]
    answers = {}

    async def send(index):
        try:
            answers[index] = await step(served, 7, flags[index], 2**index)
        except InvalidInput:
            answers[index] = None

    async with serving(dry, summing(tmp_path)) as served, anyio.create_task_group() as tasks:
        with paused():
            for index in range(len(flags)):
                tasks.start_soon(send, index)
                await anyio.sleep(0.001)
    assert [answers[index] for index in range(9)] == [1, 3, 7, None, 16, 48, 64, 192, 256]


async def test_a_wrong_step_is_refused_and_leaves_its_sequence_as_it_was(dry, tmp_path):
    async with serving(dry, summing(tmp_path, options={"max_sequences": 1})) as served:
        with pytest.raises(InvalidInput, match="non-zero or non-empty correlation ID"):
            await ask(served)
        with pytest.raises(InvalidInput, match=NOT_OPEN):
            await step(served, 1)
        await step(served, 1, "start")
        with pytest.raises(Overloaded, match="max_sequences"):
            await step(served, 2, "start")
        for x, cause in ((models.rows(2), "batch-size 1"), (np.ones((1, 5), "f"), "expected")):
            with pytest.raises(InvalidInput, match=cause):
                await ask(served, x, sequence_id=1, sequence_end=True)
        assert await step(served, 1, "end") == 2
        assert await step(served, 2, "start") == 1


@pytest.mark.parametrize("cancelled", [0, 1], ids=["running", "waiting"])
@pytest.mark.both_loops
async def test_no_step_runs_after_one_that_was_cancelled(dry, tmp_path, paused, cancelled):
    scopes, answers = [anyio.CancelScope() for _ in range(3)], {}

    async def send(index):
        with scopes[index]:
            try:
                answers[index] = await step(served, 1)
            except InvalidInput as error:
                answers[index] = error

    async with serving(dry, summing(tmp_path)) as served:
        await step(served, 1, "start")
        async with anyio.create_task_group() as tasks:
            with paused():
                for index in range(3):
                    tasks.start_soon(send, index)
                    await anyio.sleep(0.001)
                scopes[cancelled].cancel()
                await until(lambda: scopes[cancelled].cancelled_caught)
        assert "START flag" in str(answers[2])
        assert engine_of(dry).statistics().sequences == 0
        assert await step(served, 1, "start") == 1


@pytest.mark.both_loops
async def test_an_idle_sequence_gives_up_its_slot(dry, tmp_path, clock):
    async with serving(dry, summing(tmp_path, idle=5 * 10**6)) as served:
        for flags in ("start", ""):  # Each step begins its time anew.
            await step(served, 1, flags)
            await clock.advance(4.9)
            assert engine_of(dry).statistics().sequences == 1
        await clock.advance(0.5)
        await until(lambda: not engine_of(dry).statistics().sequences)
        with pytest.raises(InvalidInput, match=NOT_OPEN):
            await step(served, 1)


async def test_the_control_inputs_are_supplied(dry, tmp_path):
    text = """m (float[n, 1] x, float[n, 1] start, int32[n, 1] end, float[n, 1] ready,
    int32[n, 1] id) => (float[n, 5] y) {
        a = Cast<to = 1>(end)  b = Cast<to = 1>(id)
        y = Concat<axis = 1>(x, start, a, ready, b) }"""
    controls = (
        Control("start", "start", FLOAT),
        Control("end", "end", np.dtype("i"), (-5, 5)),
        Control("ready", "ready", FLOAT),
        Control("id", "corrid", np.dtype("i")),
    )
    x = np.full((1, 1), 9, "f")
    spec = spec_of(
        tmp_path,
        text,
        joined=True,
        sequence_batching=SequenceBatching(HOUR, controls),
        warmup=(WarmupSample("all", {"x": x, "start": x}),),
    )
    async with serving(dry, spec) as served:
        assert list(served.find("m").inputs) == ["x"]
        send = partial(ask, served, x, sequence_id=42)
        assert (await send(sequence_start=True)).tolist() == [[9, 1, -5, 1, 42]]
        assert (await send(sequence_end=True)).tolist() == [[9, 0, 5, 1, 42]]
        for key in ("42", 2**31):
            with pytest.raises(InvalidInput, match="goes into input 'id'"):
                await send(sequence_id=key, sequence_start=True)
        with pytest.raises(InvalidInput, match=r"expected \['x'\]"):
            await served.infer(Inference("m", 0, {"x": x, "start": x}, sequence_id=1))


async def test_a_wrong_initial_state_fails_the_load(dry, tmp_path):
    with pytest.raises(InvalidInput, match=r"^model 'm', version 1: initial 'before'"):
        async with serving(dry, summing(tmp_path, initial=np.zeros(3, "f"))):
            pass


@pytest.mark.both_loops
async def test_an_engine_with_state_takes_sequences_even_as_it_is_replaced(dry, tmp_path):
    load = partial(dry.load, max_batch=2, state={"before": "after"})
    served = of_engines(dry, engines := {"m": await load(models.save(tmp_path, SUM))})
    async with served.running():
        assert "sequence_batching" in served.find("m").config
        assert [await step(served, key, "start") for key in "ab"] == [1, 1]
        engines["m"] = await load(models.save(tmp_path, SUM.replace("Add", "Sub")))
        assert await step(served, "a") == 2
        assert [await step(served, "b", flags) for flags in ("start", "end")] == [-1, -2]
        with pytest.raises(InvalidInput, match=NOT_OPEN):
            await step(served, "b")


async def test_a_step_whose_output_cannot_be_reshaped_ends_its_sequence(dry, tmp_path):
    text = """m (float[n, t] x, float[n, 1] before) => (float[n, t] y, float[n, 1] after) {
        after = Exp(before)  y = Add(x, after) }"""
    fields = {
        "options": {"state": {"before": "after"}},
        "outputs": declared("y", 2, 2, reshape=(4,)),
    }
    async with serving(dry, spec_of(tmp_path, text, joined=True, **fields)) as served:
        assert (await ask(served, sequence_id=1, sequence_start=True)).shape == (1, 2, 2)
        with pytest.raises(InferenceError, match="does not fit its reshape"):
            await ask(served, np.ones((1, 3), "f"), sequence_id=1)
        with pytest.raises(InvalidInput, match=NOT_OPEN):
            await ask(served, sequence_id=1)
