"""Sequences get the answers that each would get alone, however their steps are joined."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import trt_async
from tests.sequences.kinds import FIXED, IN_PLACE, MASKED, UNMASKED, Checked, positions
from tests.support import gather, logged, settled
from trt_async import InvalidInput, InvalidType
from trt_async.events import Stepped


@pytest.mark.parametrize("options", [{}, {"graphs": 0}, {"max_batch": None}], ids=str)
@pytest.mark.both_loops
async def test_sequences_that_come_and_go_get_their_own_answers(harness, tmp_path, kind, options):
    if "max_batch" in options:
        options = options | {"axes": kind.options.get("axes", {}) | {"n": (1, 1, 4)}}
    engine = await kind.load(harness, tmp_path, **options)

    async def live(seed):
        dice = random.Random(seed)
        await anyio.sleep(dice.random() / 20)
        async with engine.sequence() as sequence:
            checked = Checked(kind, sequence, seed)
            await checked.step(dice.choice([1, 3, 60]) if kind.longest else 1)
            for _ in range(dice.randrange(12)):
                await checked.step()
                await anyio.sleep(dice.choice([0, 0, 0.002]))
            assert sequence.length == (checked.done if kind.longest else 0)

    assert await gather(*map(live, range(16))) == [None] * 16
    assert engine.statistics().sequences == 0
    assert harness.report().runs[0].gates["ledger"].checks["slot"] == "passed"


@pytest.mark.parametrize("kind", [FIXED, MASKED, IN_PLACE], ids=lambda kind: kind.name)
async def test_steps_at_different_positions_share_an_execution_and_a_graph(
    harness, tmp_path, kind, log
):
    engine = await kind.load(harness, tmp_path, lanes=1)
    await engine.warmup()
    each = [Checked(kind, engine.sequence(), seed) for seed in range(5)]
    for checked, ahead in zip(each, (0, 1, 5, 58, 70), strict=True):
        for count in [ahead] if kind.longest and ahead else [1] * min(ahead, 3):
            await checked.step(count)
    before = engine.statistics()
    for _ in range(10):  # The first goes alone, and the others wait for the lane.
        assert await gather(*(checked.step() for checked in each)) == [None] * 5
    after = engine.statistics()
    assert after.replays - before.replays == after.executions - before.executions <= 30
    assert max(len(event.sequences) for event in logged(harness, log, Stepped)) > 1


async def test_captures_and_warm_ups_between_steps_leave_the_state_alone(harness, tmp_path, kind):
    engine = await kind.load(harness, tmp_path)
    checked = Checked(kind, engine.sequence())
    for _ in range(6):
        await checked.step()
        await settled(engine)
    await engine.warmup(outputs=["y"], device_outputs=True)
    for _ in range(3):
        await checked.step()


async def test_a_slot_that_is_used_again_begins_clear(harness, tmp_path, kind, log):
    engine = await kind.load(harness, tmp_path)
    for seed, steps in enumerate((9, 2, 3, 2, 3)):
        async with engine.sequence() as sequence:
            checked = Checked(kind, sequence, seed)
            for _ in range(steps):
                await checked.step()
    assert len({event.slots for event in logged(harness, log, Stepped)}) < 5


async def test_a_sequence_can_go_on_from_a_given_state(harness, tmp_path, kind):
    engine, xs = await kind.load(harness, tmp_path), positions(200)[:5]
    initial = {
        "fixed": {"in_sum": xs.sum(0)[None, None], "in_all": kind.answer(xs)[None]},
        "masked": {"past": xs[None] - 1},
        "unmasked": {"past": xs[:, None].copy()},
        "in-place": {"cache": np.pad(xs, [(0, 95), (0, 0)])[None, None]},
    }[kind.name]
    each = [Checked(kind, engine.sequence(initial)) for _ in range(3)]
    for array in initial.values():
        array[...] = -1  # It has been copied.
    for checked in each:
        checked.done = 5
    for _ in range(3):
        assert await gather(*(checked.step() for checked in each)) == [None] * 3


@pytest.mark.parametrize(
    ("initial", "error", "message"),
    [
        ({"mask": np.ones((1, 2), "i8")}, InvalidInput, r"but the state is \['past'\]"),
        ({"past": np.ones((2, 3, 4), "f")}, InvalidInput, r"expected \(1, -1, 4\)"),
        ({"past": np.ones((1, 101, 4), "f")}, InvalidInput, "from 0 to 100"),
        ({"past": np.ones((1, 3, 4))}, InvalidType, "expected float32"),
        ([], InvalidType, "initial is a dict"),
    ],
)
async def test_a_wrong_initial_state_is_named(dry, tmp_path, initial, error, message):
    engine = await MASKED.load(dry, tmp_path)
    with pytest.raises(error, match=message):
        engine.sequence(initial)
    assert engine.statistics().sequences == 0


async def test_a_past_that_cannot_be_empty_is_not_made_up(dry, tmp_path):
    engine = await UNMASKED.load(dry, tmp_path, axes={"t": (1, 1, 8), "p": (2, 8, 99)})
    with pytest.raises(InvalidInput, match=r"\['past'\] cannot start empty.* begins at 2"):
        engine.sequence()
    assert engine.statistics().sequences == 0
    async with engine.sequence({"past": positions(200)[:2, None]}) as sequence:
        checked = Checked(UNMASKED, sequence)
        checked.done = 2
        await checked.step()


@pytest.mark.parametrize("kind", [MASKED, UNMASKED, IN_PLACE], ids=lambda kind: kind.name)
async def test_a_step_past_the_longest_length_is_refused_and_harms_nothing(harness, tmp_path, kind):
    checked = Checked(kind, (await kind.load(harness, tmp_path)).sequence())
    await checked.step(80)
    with pytest.raises(InvalidInput, match="positions 80 to 100, but a sequence has only 100"):
        await checked.step(21)
    await checked.step(19)
    await checked.step()
    with pytest.raises(InvalidInput, match="has only 100"):
        await checked.step()


async def test_a_negative_position_is_refused(dry, tmp_path):
    sequence = (await IN_PLACE.load(dry, tmp_path)).sequence()
    with pytest.raises(InvalidInput, match="positions -1 to -1"):
        await sequence.infer(IN_PLACE.step(positions(1), -1))


async def test_a_step_has_one_row_and_neither_state_nor_mask(dry, tmp_path):
    sequence, x = (await MASKED.load(dry, tmp_path)).sequence(), np.ones((1, 1, 4), "f")
    with pytest.raises(InvalidInput, match="a step has one row, got 2"):
        await sequence.infer({"x": np.ones((2, 1, 4), "f")})
    with pytest.raises(InvalidInput, match=r"unknown \['mask'\]"):
        await sequence.infer({"x": x, "mask": np.ones((1, 1), "i8")})
    with pytest.raises(InvalidInput, match=r"the outputs are \['y'\]"):
        await sequence.infer({"x": x}, outputs=["present"])
    assert list(await sequence.infer({"x": x})) == ["y"]
    assert dry.report().requests.refused == 3


async def test_a_step_can_take_and_give_device_tensors(harness, tmp_path):
    first, second = [await FIXED.load(harness, tmp_path) for _ in range(2)]
    sums, more, xs = first.sequence(), second.sequence(), positions(6)
    middle = np.array([FIXED.answer(xs[: n + 1])[0] for n in range(6)])
    for n in range(6):
        y = (await sums.infer({"x": xs[n : n + 1]}, device_outputs=True))["y"]
        got = (await more.infer({"x": y}))["y"]
        np.testing.assert_array_equal(got, FIXED.answer(middle[: n + 1]))


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("with_state", [False, True])
async def test_a_plain_infer_runs_a_model_that_writes_in_place(harness, tmp_path, with_state):
    state = IN_PLACE.options["state"] if with_state else None
    engine, xs = await IN_PLACE.load(harness, tmp_path, state=state), positions(8)
    cache = np.zeros((1, 1, 100, 4), "f")
    for n in range(8):
        given = IN_PLACE.step(xs[n : n + 1], n) | {"cache": cache}
        outputs = await engine.infer(given, device_outputs=["updated"])
        assert not np.asarray(cache)[0, 0, n].any()  # The caller's own tensor is not written.
        np.testing.assert_array_equal(outputs["y"], IN_PLACE.answer(xs[: n + 1]))
        cache = outputs["updated"]
    assert engine.statistics().replays


async def test_a_model_whose_only_output_is_written_in_place_runs(harness, tmp_path):
    text = """m (float[n, 1, 1, 4] x, int64[n] at, float[n, 1, 100, 4] cache)
        => (float[n, 1, 100, 4] updated) { updated = TensorScatter(cache, x, at) }"""
    engine = await IN_PLACE.load(harness, tmp_path, text, state=None, axes=None, graphs=0)
    given = {"x": np.ones((1, 1, 1, 4), "f"), "at": np.array([3])}
    outputs = await engine.infer(given | {"cache": np.zeros((1, 1, 100, 4), "f")})
    assert np.flatnonzero(outputs["updated"].sum(-1)).tolist() == [3]


def test_threads_take_steps_without_a_loop(backend, tmp_path, kind):
    with trt_async.open_blocking(backend=backend) as harness:
        engine = kind.load(harness, tmp_path)

        def live(seed):
            with engine.sequence() as sequence:
                checked = Checked(kind, sequence, seed)
                for _ in range(10):
                    checked.took(sequence.infer(checked.inputs()))
                return sequence.steps

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(live, range(12))) == [10] * 12
    assert harness.report().verdict == "passed"


async def test_a_steps_log_does_not_grow_with_the_number_of_state_tensors(dry, tmp_path, log):
    by_chance = re.compile(rb"inference\.resumed|loop\.stalled|\.sampled")

    async def bytes_for_ten_steps(count):
        ins = ", ".join(f"float[n, 4] in_{i}" for i in range(count))
        outs = ", ".join(f"float[n, 4] out_{i}" for i in range(count))
        adds = " ".join(f"out_{i} = Add(in_{i}, x)" for i in range(count))
        text = f"m (float[n, 4] x, {ins}) => (float[n, 4] y, {outs}) {{ {adds} y = Neg(out_0) }}"
        async with await FIXED.load(dry, tmp_path, text, lanes=1) as engine:
            await engine.warmup()
            sequence, sizes = engine.sequence(), []
            for _ in range(2):
                for _ in range(10):
                    await sequence.infer({"x": positions(1)})
                logged(dry, log, Stepped)
                lines = log.read_bytes().splitlines()
                sizes.append(sum(len(line) for line in lines if not by_chance.search(line)))
        return sizes[1] - sizes[0]

    assert await bytes_for_ten_steps(24) < 1.1 * await bytes_for_ten_steps(1) < 12_000
