"""``sequence.generate``: what it gives, what it leaves of the sequence, and what it refuses."""

import gc
import random

import anyio
import numpy as np
import pytest

import trt_async
from tests.models import save
from tests.sequences.generators import (
    CROSS,
    FED,
    FIXED,
    GENERATORS,
    IN_PLACE,
    MASKED,
    SLIDING,
    UNMASKED,
    first_step,
)
from tests.support import until
from trt_async import Closed, Expired, InferenceError, InvalidInput, InvalidType
from trt_async.execution.bursts import LaterSteps
from trt_async.scheduling import steps as pacing

every_kind = pytest.mark.parametrize("model", GENERATORS, ids=lambda model: model.name)


@pytest.fixture(autouse=True)
def _runs_ahead_however_slow_the_host_is(monkeypatch):
    monkeypatch.setattr(pacing, "BURST", 1e6)
    monkeypatch.setattr(pacing, "LONGEST", 1e6)


async def tokens_of(generation):
    return [outputs["next"].item() async for outputs in generation]


@every_kind
@pytest.mark.parametrize("max_batch", [4, None])
async def test_it_gives_each_step_and_the_sequence_goes_on(harness, tmp_path, model, max_batch):
    axes = model.options.get("axes", {}) | {"t": (1, 1, 8), "n": (1, 1, 4)}
    engine = await model.load(harness, tmp_path, max_batch=max_batch, axes=axes)
    await engine.warmup()
    expected = model.tokens([7, 3, 9], 81, seed=3)
    async with engine.sequence(model.initial(3)) as sequence:
        got = await tokens_of(sequence.generate(first_step([7, 3, 9]), **FED, steps=80))
        assert got == expected[:80]
        assert (sequence.steps, sequence.length) == (80, 0 if model is FIXED else 82)
        outputs = await sequence.infer(first_step(got[-1:], 82))
    assert outputs["next"].item() == expected[80]
    # Every length of a past with no mask has its own shapes, so those steps go one by one.
    executions = engine.statistics().executions
    assert executions == 81 if model is UNMASKED else executions < 16


@every_kind
@pytest.mark.both_loops
async def test_sequences_that_come_and_go_get_what_they_get_alone(harness, tmp_path, model):
    engine = await model.load(harness, tmp_path, max_batch=8)
    await engine.warmup()
    checked = []

    async def caller(seed):
        choose = random.Random(seed)
        prompt = [choose.randrange(200) for _ in range(choose.randint(1, 4))]
        steps, how = choose.randint(2, 90), choose.choice(["whole"] * 4 + ["stop", "leave", "step"])
        expected, got = model.tokens(prompt, steps, seed), []
        last = choose.randrange(steps)
        stop = {"next": [expected[last]]} if how == "stop" else None
        await until(lambda: len(checked) >= seed - 12)
        async with engine.sequence(model.initial(seed)) as sequence:
            if how == "step":
                step = first_step(prompt)
                while len(got) < min(steps, 8):
                    got.append((await sequence.infer(step))["next"].item())
                    step = first_step(got[-1:], len(prompt) + len(got) - 1)
            else:
                with anyio.CancelScope() as scope:
                    generation = sequence.generate(
                        first_step(prompt), **FED, steps=steps, stop=stop
                    )
                    async for outputs in generation:
                        got.append(outputs["next"].item())
                        if how == "leave" and len(got) > last:
                            scope.cancel()
        count = {"stop": expected.index(expected[last]) + 1, "step": min(steps, 8), "whole": steps}
        assert got == expected[: count.get(how, max(len(got), last + 1))]
        checked.append(seed)

    async with anyio.create_task_group() as tasks:
        for seed in range(24 if model is UNMASKED else 64):
            tasks.start_soon(caller, seed)
    statistics = engine.statistics()
    assert max(statistics.batches) > 1
    assert (statistics.sequences, statistics.failed) == (0, 0)


@pytest.mark.parametrize("model", [IN_PLACE, CROSS], ids=lambda model: model.name)
async def test_one_that_leaves_its_row_early_can_go_on(harness, tmp_path, model):
    engine = await model.load(harness, tmp_path, lanes=1)
    await engine.warmup()

    async def caller(seed, lengths):
        got, step = [], first_step([seed])
        async with engine.sequence(model.initial(seed)) as sequence:
            for steps in lengths:
                got += await tokens_of(sequence.generate(step, **FED, steps=steps))
                step = first_step(got[-1:], len(got))
        assert got == model.tokens([seed], sum(lengths), seed)

    async with anyio.create_task_group() as tasks:
        for seed, lengths in enumerate([(5, 9, 30, 3, 7), (33, 12, 6, 40), (12, 4, 20, 50)]):
            tasks.start_soon(caller, seed, lengths)
    assert max(engine.statistics().batches) > 1


@pytest.mark.parametrize("last", [0, 1, 5, 32, 33, 39])
async def test_nothing_past_a_stop_is_given_and_the_sequence_ends(harness, tmp_path, last):
    engine = await MASKED.load(harness, tmp_path)
    sums = []
    async with engine.sequence() as sequence:
        async for outputs in sequence.generate(first_step([4]), **FED, steps=40):
            sums.append(outputs["sum"].item())
    async with engine.sequence() as sequence:
        stop = {"sum": [sums[last], -1]}
        generation = sequence.generate(
            first_step([4]), **FED, steps=40, stop=stop, outputs=["next"]
        )
        given = [outputs async for outputs in generation]
        assert [list(outputs) for outputs in given] == [["next"]] * (last + 1)
        assert [outputs["next"].item() for outputs in given] == MASKED.tokens([4], last + 1)
        assert (sequence.closed, sequence.steps) == (True, last + 1)
        with pytest.raises(Closed, match=f"generate stopped at step {last + 1}"):
            await sequence.infer(first_step([1]))


@pytest.mark.parametrize("model", [MASKED, UNMASKED, IN_PLACE], ids=lambda model: model.name)
async def test_it_gives_all_that_fits_in_the_cache_and_then_says_so(harness, tmp_path, model):
    engine, got = await model.load(harness, tmp_path), []
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1, 2, 3]), **FED, steps=500)
        for _ in range(98):
            got.append((await anext(generation))["next"].item())
        with pytest.raises(InvalidInput, match="positions 100 to 100, but a sequence has only 100"):
            await anext(generation)
        assert await tokens_of(generation) == []
    assert got == model.tokens([1, 2, 3], 98)


async def test_a_slow_reader_holds_back_only_its_own_sequence(harness, tmp_path):
    engine = await SLIDING.load(harness, tmp_path)
    async with engine.sequence() as slow, engine.sequence() as quick:
        waiting = slow.generate(first_step([5] * 6), **FED, steps=10**9)
        first = await anext(waiting)
        got = await tokens_of(quick.generate(first_step([6]), **FED, steps=300))
        assert got == SLIDING.tokens([6], 300)
        await until(lambda: not engine.statistics().running)
        assert 0 < len(waiting._unread) < 2 * pacing.MOST_STEPS
        rest = [await anext(waiting) for _ in range(100)]
    assert [each["next"].item() for each in (first, *rest)] == SLIDING.tokens([5] * 6, 101)


async def test_a_reader_may_change_what_it_is_given(harness, tmp_path):
    engine, got = await UNMASKED.load(harness, tmp_path), []
    async with engine.sequence() as sequence:
        async for outputs in sequence.generate(first_step([9]), **FED, steps=20):
            got.append(outputs["next"].item())
            outputs["next"][...] = 0
    assert got == UNMASKED.tokens([9], 20)


@pytest.mark.both_loops
async def test_to_leave_it_ends_the_sequence_and_frees_its_slot(dry, tmp_path):
    engine = await FIXED.load(dry, tmp_path, max_sequences=1)
    sequence = engine.sequence()
    async for _ in sequence.generate(first_step([1]), **FED, steps=1000):
        break
    with pytest.raises(Closed, match="ended when generate was left"):
        await sequence.infer(first_step([1]))
    async with engine.sequence() as another:
        assert await tokens_of(another.generate(first_step([2]), **FED, steps=3)) == FIXED.tokens(
            [2], 3
        )


async def test_one_that_was_never_read_leaves_the_sequence_alone(dry, tmp_path):
    engine = await FIXED.load(dry, tmp_path)
    async with engine.sequence() as sequence:
        sequence.generate(first_step([1]), **FED, steps=5)
        assert (await sequence.infer(first_step([2])))["next"].item() == FIXED.tokens([2], 1)[0]


async def test_a_sequence_takes_no_other_step_while_it_generates(dry, tmp_path):
    engine = await FIXED.load(dry, tmp_path)
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=9)
        first = await anext(generation)
        with pytest.raises(InvalidInput, match="a step under way"):
            await sequence.infer(first_step([2]))
        with pytest.raises(InvalidInput, match="a step under way"):
            await anext(sequence.generate(first_step([2]), **FED, steps=9))
        assert [first["next"].item(), *await tokens_of(generation)] == FIXED.tokens([1], 9)


@pytest.mark.both_loops
@pytest.mark.parametrize("closed", ["sequence", "engine"])
async def test_closing_ends_it_with_the_reason(dry, tmp_path, closed):
    engine = await FIXED.load(dry, tmp_path)
    sequence = engine.sequence()
    generation = sequence.generate(first_step([1]), **FED, steps=200)
    await anext(generation)
    await (sequence if closed == "sequence" else engine).aclose()
    with pytest.raises(Closed, match=f"{closed}.* is closed"):
        await tokens_of(generation)
    assert sequence.closed


@pytest.mark.both_loops
@pytest.mark.parametrize("how", ["invalid", "expired", "cancelled"])
async def test_a_first_step_that_never_ran_leaves_the_sequence_as_it_was(
    dry, tmp_path, paused, how
):
    engine = await FIXED.load(dry, tmp_path, lanes=1)
    async with engine.sequence() as sequence, engine.sequence() as other:
        async with anyio.create_task_group() as tasks:
            with paused():
                tasks.start_soon(other.infer, first_step([3]))
                await until(lambda: engine.statistics().running)
                if how == "invalid":
                    with pytest.raises(InvalidInput, match="missing"):
                        await anext(sequence.generate({"ids": np.array([[1]])}, **FED, steps=5))
                elif how == "expired":
                    with pytest.raises(Expired):
                        await anext(
                            sequence.generate(first_step([1]), **FED, steps=5, timeout=0.01)
                        )
                else:
                    with anyio.move_on_after(0.01):
                        await anext(sequence.generate(first_step([1]), **FED, steps=5))
        got = await tokens_of(sequence.generate(first_step([2]), **FED, steps=5))
    assert got == FIXED.tokens([2], 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 0}, InvalidInput, "steps"),
        ({"steps": 1.5}, (InvalidInput, InvalidType), "steps"),
        ({"feedback": ["ids"]}, InvalidType, r"feedback is \{input: output\}"),
        ({"feedback": {"total": "next"}}, InvalidInput, "names 'total', but a step's inputs"),
        ({"feedback": {"ids": "new_total"}}, InvalidInput, "but a step's outputs"),
        ({"feedback": {"ids": "sum"}}, InvalidInput, "of float32, cannot become input 'ids'"),
        ({"positions": "ids"}, InvalidInput, "must hold integers and not be fed back"),
        ({"positions": "nowhere"}, InvalidInput, "positions names 'nowhere'"),
        ({"stop": [1]}, InvalidType, r"stop is \{output: values\}"),
        ({"stop": {"eos": [1]}}, InvalidInput, "stop names 'eos'"),
        ({"stop": {"next": ["</s>"]}}, InvalidType, "not numbers"),
        ({"stop": {"next": [None]}}, InvalidType, "not numbers"),
        ({"stop": {"next": [1.5]}}, InvalidInput, "but it is int64"),
        ({"outputs": ["logits"]}, InvalidInput, "outputs names 'logits'"),
    ],
)
async def test_wrong_arguments_are_refused_at_once(dry, tmp_path, options, error, message):
    engine = await FIXED.load(dry, tmp_path)
    async with engine.sequence() as sequence:
        with pytest.raises(error, match=message):
            sequence.generate(first_step([1]), **{**FED, "steps": 5, **options})
        assert not sequence.closed


def test_a_thread_generates_in_a_for_loop(tmp_path):
    with trt_async.open_blocking(backend="dry-run") as harness:
        engine = CROSS.load(harness, tmp_path)
        with engine.sequence(CROSS.initial(2)) as sequence:
            generation = sequence.generate(first_step([8, 1]), **FED, steps=70)
            assert [outputs["next"].item() for outputs in generation] == CROSS.tokens([8, 1], 70, 2)
            assert (sequence.steps, sequence.closed) == (70, False)
    assert harness.report().verdict == "passed"


async def test_a_step_that_fails_unread_keeps_no_slot(dry, tmp_path, monkeypatch):
    def failing(*arguments, **options):
        raise InferenceError("it broke")

    engine = await FIXED.load(dry, tmp_path)
    sequence = engine.sequence()
    monkeypatch.setattr(LaterSteps, "prepare", failing)
    generation = sequence.generate(first_step([1]), **FED, steps=50)
    await anext(generation)
    await until(lambda: engine.statistics().failed)
    del generation

    def slot_is_free():
        gc.collect()
        return not any("slots" in note for note in dry.report().runs[0].gates["ledger"].notes)

    await until(slot_is_free)


async def test_a_failure_comes_in_its_place_and_ends_the_sequence(dry, tmp_path, monkeypatch):
    def failing(*arguments, **options):
        raise InferenceError("it broke")

    engine = await FIXED.load(dry, tmp_path)
    monkeypatch.setattr(LaterSteps, "begin", failing)
    async with engine.sequence() as sequence:
        generation = sequence.generate(first_step([1]), **FED, steps=50)
        assert (await anext(generation))["next"].item() == FIXED.tokens([1], 1)[0]
        with pytest.raises(InferenceError, match="it broke"):
            await anext(generation)
        with pytest.raises(Closed, match="failed in generate: it broke"):
            await sequence.infer(first_step([1]))


@pytest.mark.both_loops
async def test_closing_wakes_a_reader_that_is_waiting(dry, tmp_path, paused):
    engine = await FIXED.load(dry, tmp_path)
    sequence = engine.sequence()

    async def close():
        await until(lambda: engine.statistics().running)
        sequence.close()

    with paused():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(close)
            with pytest.raises(Closed, match="this sequence is closed"):
                await anext(sequence.generate(first_step([1]), **FED, steps=50))


@pytest.mark.parametrize(
    ("declared", "first", "expected"),
    [
        ("n, t", [[4, 5, 6]], [[4, 5, 6], [7], [8], [9]]),
        ("n, t", [[0, 0, 1]], [[0, 0, 1], [2], [3], [4]]),
        ("u", [4, 5, 6], [[4, 5, 6], [7], [8], [9]]),
        ("n, 2, t", [[[4, 5, 6], [0, 1, 2]]], [[4, 5, 6, 0, 1, 2], [7, 3], [8, 4], [9, 5]]),
        ("n", [-4], [[-4], [-1], [0], [1]]),
        ("n, 1", [[4]], [[4], [7], [8], [9]]),
    ],
)
async def test_positions_of_any_shape_follow_a_prompt(harness, tmp_path, declared, first, expected):
    text = f"""m (int64[n, t] ids, int32[{declared}] at, float[n, 1] old)
    => (int64[n, 1] next, int32[{declared}] seen, float[n, 1] new) {{
        next = ReduceMax(ids, axis)  seen = Identity(at)  new = Neg(old) }}"""
    axes = {"n": (1, 1, 2), "t": (1, 1, 4)} | ({"u": (1, 1, 4)} if declared == "u" else {})
    engine = await harness.load(
        save(tmp_path, text, axis=np.array([1])), axes=axes, state={"old": "new"}
    )
    async with engine.sequence() as sequence:
        prompt = {"ids": np.array([[1, 2, 3]]), "at": np.int32(first)}
        generation = sequence.generate(prompt, **FED, steps=4)
        assert [y["seen"].ravel().tolist() async for y in generation] == expected


async def test_a_lone_position_is_refused_if_nothing_shows_its_stride(dry, tmp_path):
    text = """m (float[n, 8] x, int64[n] at, float[n, p] past)
    => (float[n, 8] y, int64[n] seen, float[n, q] present) {
        all = Concat<axis = 1>(past, x)  present = Slice(all, start, end, axis)
        y = Neg(x)  seen = Identity(at) }"""
    path = save(tmp_path, text, start=np.array([-3]), end=np.array([99]), axis=np.array([1]))
    engine = await dry.load(path, axes={"p": (0, 3, 3)}, max_batch=2, state={"past": "present"})
    async with engine.sequence() as sequence:
        first = {"x": np.ones((1, 8), "f"), "at": np.array([0])}
        with pytest.raises(InvalidInput, match="nothing shows how far 'at' should move on"):
            await anext(sequence.generate(first, feedback={"x": "y"}, positions="at", steps=3))


async def test_inputs_that_are_not_fed_back_stay_as_they_were_given(dry, tmp_path):
    engine, first = await FIXED.load(dry, tmp_path), first_step([2])
    async with engine.sequence() as sequence:
        sums = []
        async for outputs in sequence.generate(first, feedback={}, steps=80):
            sums.append(outputs["sum"].item())
            first["ids"][...] = 9
    assert sums == [4 * count for count in range(1, 81)]


@pytest.mark.parametrize("how", ["dropped", "closed"])
async def test_to_leave_it_just_before_the_cache_is_full_ends_the_sequence(dry, tmp_path, how):
    engine = await MASKED.load(dry, tmp_path)
    sequence = engine.sequence()
    generation = sequence.generate(first_step([1]), **FED, steps=500)
    for _ in range(100):
        await anext(generation)
    if how == "closed":
        await generation.aclose()
    else:
        del generation
    assert sequence.closed


async def test_a_row_that_was_left_early_is_filled_again(dry, tmp_path, paused):
    engine = await IN_PLACE.load(dry, tmp_path, lanes=1)
    await engine.warmup()
    sequences, texts = [engine.sequence(), engine.sequence()], [[], []]

    async def go_on(index, steps):
        step = first_step(texts[index][-1:] or [index], len(texts[index]))
        texts[index] += await tokens_of(sequences[index].generate(step, **FED, steps=steps))

    for counts in ((3, 9), (1, 1)):
        async with anyio.create_task_group() as tasks:
            with paused():  # They gather behind a request that belongs to no sequence.
                whole = first_step([0]) | {"cache": np.zeros((1, 1, 100, 1), "f")}
                tasks.start_soon(engine.infer, whole)
                await until(lambda: engine.statistics().running)
                for index, steps in enumerate(counts):
                    tasks.start_soon(go_on, index, steps)
                await until(lambda: engine.statistics().queued == 2)
    assert texts == [IN_PLACE.tokens([0], 4), IN_PLACE.tokens([1], 10)]
