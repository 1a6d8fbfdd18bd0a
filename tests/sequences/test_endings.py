"""A step takes effect once, whole, or not at all. Where that is in doubt, its sequence ends."""

import gc
import signal
import threading
from functools import partial

import anyio
import numpy as np
import pytest

import trt_async
from tests.sequences.kinds import FIXED, IN_PLACE, MASKED, Checked, positions
from tests.support import gather, logged, until
from trt_async import Closed, Expired, InferenceError, InvalidInput, OutOfMemory, Overloaded
from trt_async.events import Stepped
from trt_async.execution.instance import Instance
from trt_async.execution.state import StateBatch
from trt_async.runtime import interrupts

pytestmark = pytest.mark.both_loops


async def begun(harness, folder, kind, count, **options):
    engine = await kind.load(harness, folder, lanes=1, **options)
    await engine.warmup()
    each = [Checked(kind, engine.sequence(), seed) for seed in range(count)]
    for checked in each:
        await checked.step()
    return engine, each


async def test_a_step_that_ends_in_the_queue_leaves_the_state_as_it_was(
    dry, tmp_path, kind, paused
):
    engine, (ahead, expiring, cancelled) = await begun(dry, tmp_path, kind, 3)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(ahead.step)
            await until(lambda: engine.statistics().running)
            with pytest.raises(Expired):
                await expiring.step(timeout=0.01)
            with anyio.move_on_after(0.01) as scope:
                await cancelled.step()
            assert scope.cancelled_caught
    for checked in (ahead, expiring, cancelled):
        await checked.step()


async def test_a_step_that_is_cancelled_while_it_runs_ends_its_sequence_alone(
    dry, tmp_path, kind, paused
):
    engine, (cancelled, other) = await begun(dry, tmp_path, kind, 2)
    with paused():
        with anyio.move_on_after(0.02):
            await cancelled.step()
        assert engine.statistics().sequences == 1
        dry._device.outputs.flush()  # Its slot is still being written, and must not be freed.
    with pytest.raises(Closed, match="step 2 was cancelled while it ran"):
        await cancelled.step()
    await other.step()
    await Checked(kind, engine.sequence(), 7).step()


async def test_an_urgent_step_overtakes(dry, log, tmp_path, paused):
    engine, each = await begun(dry, tmp_path, FIXED, 3, max_batch=1)
    async with anyio.create_task_group() as tasks:
        with paused():
            for index, priority in enumerate((0, 0, -1)):
                tasks.start_soon(partial(each[index].step, priority=priority))
                await until(lambda i=index: (s := engine.statistics()).running + s.queued > i)
    ran = [event.sequences for event in logged(dry, log, Stepped)[-3:]]
    assert ran == [(each[index].sequence.id,) for index in (0, 2, 1)]


async def test_a_second_step_at_once_is_refused_and_the_first_stands(dry, tmp_path, paused):
    engine, (checked,) = await begun(dry, tmp_path, FIXED, 1)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(checked.step)
            await until(lambda: engine.statistics().running)
            with pytest.raises(InvalidInput, match="has a step under way"):
                await checked.step()
    await checked.step()


async def test_a_sequence_that_is_closed_during_a_step_still_gets_that_answer(
    dry, tmp_path, paused
):
    engine, (checked,) = await begun(dry, tmp_path, IN_PLACE, 1)
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(checked.step)
            await until(lambda: engine.statistics().running)
            checked.sequence.close()
            dry._device.outputs.flush()
    assert checked.done == 2
    with pytest.raises(Closed, match="this sequence is closed"):
        await checked.step()


@pytest.mark.parametrize("graphs", [None, 0])
async def test_a_bad_input_harms_no_other_unless_state_was_written_in_place(
    dry, tmp_path, kind, graphs, paused
):
    engine, (ahead, *each) = await begun(dry, tmp_path, kind, 5, graphs=graphs)
    model, results = engine._served.replica.loaded.model, []
    compute = model.compute

    def refusing_nan(inputs):
        if np.isnan(inputs["x"]).any():
            raise InferenceError("a bad input")
        return compute(inputs)

    async def together():
        steps = [checked.step() for checked in each[1:]]
        bad = each[0].inputs()
        results.extend(await gather(each[0].sequence.infer(bad | {"x": bad["x"] * np.nan}), *steps))

    model.compute = refusing_nan
    async with anyio.create_task_group() as tasks:
        with paused():
            tasks.start_soon(ahead.step)
            await until(lambda: engine.statistics().running)
            tasks.start_soon(together)
            await until(lambda: engine.statistics().queued == 4)
    later = await gather(*(checked.step() for checked in each))
    if kind is IN_PLACE and graphs is None:
        assert [type(result) for result in results] == [InferenceError] * 4
        assert all("had written its state: a bad input" in str(error) for error in later)
    else:
        assert [type(result) for result in results] == [InferenceError] + [type(None)] * 3
        assert later == [None] * 4
    await ahead.step()


async def test_a_failure_after_a_step_has_taken_effect_does_not_run_it_again(
    dry, tmp_path, monkeypatch
):
    _, each = await begun(dry, tmp_path, FIXED, 4)
    collect = Instance.collect

    def failing(instance, job):
        collect(instance, job)
        raise InferenceError("too late")

    monkeypatch.setattr(Instance, "collect", failing)
    for kind in (InferenceError, Closed):
        assert {type(r) for r in await gather(*(checked.step() for checked in each))} == {kind}


async def test_past_the_limit_a_sequence_is_refused_until_one_ends(harness, tmp_path):
    engine = await FIXED.load(harness, tmp_path, max_sequences=2)
    first, second = engine.sequence(), engine.sequence()
    with pytest.raises(Overloaded, match=r"2 sequences are open.* max_sequences"):
        engine.sequence()
    await first.aclose()
    await Checked(FIXED, engine.sequence()).step()
    await Checked(FIXED, second).step()


async def test_a_slot_comes_back_when_its_sequence_is_collected(harness, tmp_path):
    engine = await IN_PLACE.load(harness, tmp_path, max_sequences=1)
    await engine.warmup()
    await harness.trim()
    before = harness.statistics().live_bytes
    for _ in range(3):
        checked = Checked(IN_PLACE, engine.sequence())
        checked.cycle = checked
        await checked.step()
        assert harness.statistics().live_bytes > before
        del checked
        gc.collect()
    await until(lambda: harness.statistics().live_bytes == before)


async def test_closing_an_engine_frees_the_slots_of_open_sequences(harness, tmp_path):
    engine, (checked,) = await begun(harness, tmp_path, MASKED, 1)
    await engine.aclose()
    assert harness.statistics().live_bytes == 0
    for late in (checked.step, engine.sequence):
        with pytest.raises(Closed, match="is closed"):
            await late()


async def test_slots_count_against_the_memory_limit_and_leave_room_for_steps(tmp_path):
    text = FIXED.text.replace(", 4]", ", 16384]")
    async with trt_async.open_harness(backend="dry-run", memory_limit=8 << 20) as harness:
        engine, sequences = await FIXED.load(harness, tmp_path, text), []
        with pytest.raises(Overloaded, match="262,144 bytes each, which is all that memory_limit"):
            sequences.extend(engine.sequence() for _ in range(100))
        for total in (1, 3):
            steps = (sequence.infer({"x": np.ones((1, 16384), "f")}) for sequence in sequences)
            assert all((outputs["y"] == total).all() for outputs in await gather(*steps))
        assert len(sequences) << 18 < harness.statistics().live_bytes <= 8 << 20
    assert len(sequences) > 12
    assert harness.report().verdict == "passed"


async def test_a_first_step_that_is_refused_its_slot_can_be_taken_again(backend, tmp_path):
    refusing = []
    async with trt_async.open_harness(backend=backend, on_allocate=lambda _: not refusing) as own:
        engine, (old,) = await begun(own, tmp_path, IN_PLACE, 1)
        new = Checked(IN_PLACE, engine.sequence(), 1)
        refusing.append(True)
        results = await gather(new.step(), old.step())
        assert [type(result) for result in results] == [OutOfMemory, type(None)]
        refusing.clear()
        assert await gather(new.step(), old.step()) == [None, None]
    assert own.report().verdict == "passed"


async def test_a_slot_is_asked_for_on_a_worker_even_if_a_table_could_be_repeated(tmp_path):
    def allow(request):
        threads.append(threading.current_thread())
        return True

    threads = []
    async with trt_async.open_harness(backend="dry-run", on_allocate=allow) as own:
        engine, (old,) = await begun(own, tmp_path, IN_PLACE, 1)
        await engine.warmup()
        await old.step()
        threads.clear()
        await Checked(IN_PLACE, engine.sequence(), 1).step()
        assert threads
        assert threading.current_thread() not in threads


async def test_the_gate_finds_a_slot_that_was_not_cleared(tmp_path, monkeypatch):
    def without_clearing(state, call, slot, stream):
        outputs, size = state._device.outputs, state.slots.size
        slot.memory = outputs.take_slot(state._loaded.engine, call.id, size, stream)
        slot.address, slot.allocation = slot.memory._block.address, slot.memory._block.id

    monkeypatch.setattr(StateBatch, "_clear", without_clearing)
    async with trt_async.open_harness(backend="dry-run", logger=False) as harness:
        await (await FIXED.load(harness, tmp_path)).sequence().infer({"x": positions(1)})
    assert [(f.gate, f.check) for f in harness.report().findings] == [("ledger", "slot")]


async def test_the_gate_finds_a_step_that_ran_twice(tmp_path, monkeypatch):
    enqueue = Instance.enqueue
    monkeypatch.setattr(Instance, "enqueue", lambda *given: [enqueue(*given) for _ in range(2)])
    async with trt_async.open_harness(backend="dry-run", logger=False) as harness:
        engine = await FIXED.load(harness, tmp_path, graphs=0)
        await engine.sequence().infer({"x": positions(1)})
    assert {(f.gate, f.check) for f in harness.report().findings} == {("ledger", "slot")}


def test_ctrl_c_that_arrives_as_a_step_returns_ends_its_sequence(tmp_path, monkeypatch, request):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted():
        release()
        raise KeyboardInterrupt

    release = interrupts.release
    with trt_async.open_blocking(backend="dry-run") as harness:
        sequence = FIXED.load(harness, tmp_path).sequence()
        with monkeypatch.context() as patch:
            patch.setattr(interrupts, "release", interrupted)
            with pytest.raises(KeyboardInterrupt):
                sequence.infer({"x": positions(1)})
        assert sequence.closed


def test_an_engine_that_a_finalizer_closes_frees_slots_that_are_being_collected(tmp_path):
    class Owner:
        def __del__(self):
            engine.close()

    with trt_async.open_blocking(backend="dry-run") as harness:
        engine, owner = FIXED.load(harness, tmp_path), Owner()
        owner.cycle, owner.sequence = owner, engine.sequence()
        owner.sequence.infer({"x": positions(1)})
        del owner
        gc.collect()
    assert harness.report().verdict == "passed"
