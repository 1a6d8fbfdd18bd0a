"""State that grows to a length and then slides, and state that cannot be carried."""

from dataclasses import replace

import numpy as np
import pytest

import trt_async
from tests.models import save
from tests.sequences.generators import (
    FED,
    MASKED,
    SLIDING,
    SLIDING_MASKED,
    UNMASKED,
    WINDOW,
    first_step,
)
from tests.support import gather, logged
from trt_async import InvalidModel
from trt_async.events import Unbatched

FRAMES = "float[n, t] frames, float[n, p] cache"
STATE = {"cache": "next"}


def sliding(folder, window, body="next = Slice(both, start, end, axis)"):
    text = f"""m ({FRAMES}) => (float[n, 1] y, float[n, q] next) {{
        both = Concat<axis = 1>(cache, frames)  y = ReduceSum(both, axis)  {body} }}"""
    weights = {"axis": [1], "start": [-window], "end": [999]}
    return save(folder, text, **{k: np.array(v) for k, v in weights.items() if k in text})


@pytest.mark.parametrize(
    ("window", "longest", "sizes"),
    [
        (4, 4, [1] * 9),
        (4, 64, [1] * 9),
        (2, 2, [1, 1, 3, 1]),
        (5, 5, [3, 3, 1, 8, 2]),
        (3, 9, [8] * 3),
    ],
)
async def test_a_cache_fills_and_then_slides(harness, tmp_path, window, longest, sizes):
    axes = {"p": (0, 2, longest), "t": (min(sizes), min(sizes), max(sizes))}
    engine = await harness.load(sliding(tmp_path, window), axes=axes, max_batch=4, state=STATE)
    seen = []
    async with engine.sequence() as sequence:
        assert sequence.max_length == 0
        for size in sizes:
            frames = [2.0**i for i in range(len(seen), len(seen) + size)]
            outputs = await sequence.infer({"frames": np.float32([frames])})
            assert outputs["y"].item() == sum(seen[-window:] + frames)
            seen += frames


@pytest.mark.parametrize("model", [SLIDING, SLIDING_MASKED], ids=lambda model: model.name)
async def test_full_windows_share_a_batch_whatever_their_lengths(harness, tmp_path, model):
    engine = await model.load(harness, tmp_path, lanes=1)

    async def caller(prompt):
        async with engine.sequence() as sequence:
            generation = sequence.generate(first_step(prompt), **FED, steps=200)
            assert [y["next"].item() async for y in generation] == model.tokens(prompt, 200)

    await gather(*(caller([i] * (WINDOW + i)) for i in range(3)))
    assert max(engine.statistics().batches) > 1


@pytest.mark.parametrize("second", [5, 999])
async def test_each_tensor_has_its_own_window_or_none(harness, tmp_path, second):
    text = """m (float[n, 1] x, float[n, p] a, float[n, r] b)
    => (float[n, 1] y, float[n, q] next_a, float[n, s] next_b) {
        all_a = Concat<axis = 1>(a, x)  next_a = Slice(all_a, short, end, axis)
        all_b = Concat<axis = 1>(b, x)  next_b = Slice(all_b, long, end, axis)
        sum_a = ReduceSum(all_a, axis)  sum_b = ReduceSum(all_b, axis)  y = Add(sum_a, sum_b) }"""
    weights = {"axis": [1], "short": [-3], "long": [-second], "end": [999]}
    path = save(tmp_path, text, **{name: np.array(value) for name, value in weights.items()})
    axes, state = {"p": (0, 2, 3), "r": (0, 2, 19)}, {"a": "next_a", "b": "next_b"}
    engine = await harness.load(path, axes=axes, max_batch=2, state=state)
    xs = [2.0**i for i in range(20)]
    async with engine.sequence() as sequence:
        assert sequence.max_length == (0 if second == 5 else 20)
        for count, x in enumerate(xs, 1):
            y = (await sequence.infer({"x": np.float32([[x]])}))["y"].item()
            assert y == sum(xs[:count][-4:]) + sum(xs[:count][-second - 1 :])


RESETS = """shape = Shape<start = 1>(both)  six = Constant<value_ints = [6]>()
    count = Mod(shape, six)  first = Constant<value_ints = [0]>()
    next = Slice(both, first, count, axis)"""
CUTS_FIRST = "old = Slice(cache, start, end, axis)  next = Concat<axis = 1>(old, frames)"


@pytest.mark.parametrize(
    ("window", "body", "longest", "message"),
    [
        (4, RESETS, 11, "went from 11 positions to 0"),
        (4, RESETS, 15, "where 4 were expected"),
        (4, CUTS_FIRST, 16, "were expected. State keeps its shape, grows, or grows to one length"),
    ],
    ids=["emptied", "reset", "cut before the step"],
)
async def test_other_state_is_refused_at_load(dry, tmp_path, window, body, longest, message):
    axes = {"p": (0, 2, longest), "t": (1, 1, 1 if body is RESETS else 4)}
    with pytest.raises(InvalidModel, match=message):
        await dry.load(sliding(tmp_path, window, body), axes=axes, max_batch=4, state=STATE)


async def test_a_window_whose_mask_hides_nothing_is_refused(dry, tmp_path):
    text = SLIDING_MASKED.text.replace("kept = Mul(restored, real)", "kept = Max(restored, real)")
    with pytest.raises(InvalidModel, match="does not hide padding"):
        await replace(SLIDING_MASKED, text=text).load(dry, tmp_path)


async def test_a_merged_decoder_is_refused_with_the_files_to_use(dry, tmp_path):
    text = """m (float[n, 1] x, float[n, s] past_encoder, bool[1] use_cache_branch)
    => (float[n, 1] y, float[m, r] present_encoder) {
        y = Identity(x)
        present_encoder = If(use_cache_branch) <
            then_branch = a () => (float[0, 1] none) { none = Constant<value = float[0, 1] {}>() },
            else_branch = b () => (float[n, 1] made) { made = Identity(x) }> }"""
    options = {"axes": {"s": (2, 2, 8)}, "max_batch": 2, "state": {"past_*": "present_*"}}
    with pytest.raises(InvalidModel, match=r"merged decoder.*decoder_with_past_model\.onnx"):
        await dry.load(save(tmp_path, text), **options)


@pytest.mark.parametrize(
    ("model", "max_batch", "notices"),
    [(UNMASKED, 4, 1), (UNMASKED, 1, 0), (MASKED, 4, 0), (SLIDING, 4, 0)],
)
async def test_a_decoder_with_no_mask_says_once_that_it_will_not_batch(
    dry, log, tmp_path, model, max_batch, notices
):
    engine = await model.load(dry, tmp_path, max_batch=max_batch)
    async with engine.sequence() as sequence:
        await sequence.infer(first_step([1]))
    said = logged(dry, log, Unbatched)
    assert len(said) == notices
    assert all(each.level == "warning" and "export it with a mask" in each.reason for each in said)


async def test_a_window_past_its_range_is_a_limit(dry, tmp_path):
    axes = {"p": (0, 2, 8), "t": (1, 1, 4)}
    engine = await dry.load(sliding(tmp_path, 9), axes=axes, max_batch=4, state=STATE)
    async with engine.sequence() as sequence:
        sums = [(await sequence.infer({"frames": np.ones((1, 3), "f")}))["y"].item() for _ in "abc"]
        assert (sums, sequence.max_length) == ([3, 6, 9], 9)


async def test_a_masked_window_that_keeps_its_first_positions_is_refused(dry, tmp_path):
    sinks = """sink = Slice(all, zero, one, one)
        rest = Slice(all, one, end, one)  recent = Slice(rest, back, end, one)
        present = Concat<axis = 1>(sink, recent)"""
    text = SLIDING_MASKED.text.replace("present = Slice(all, back, end, one)", sinks)
    with pytest.raises(InvalidModel, match="does not begin with the last positions"):
        await replace(SLIDING_MASKED, text=text).load(dry, tmp_path)


async def test_the_size_of_another_input_is_not_taken_for_the_masks(dry, tmp_path):
    text = SLIDING_MASKED.text.replace("float[n, p] past", "float[n, p] past, float[n, 3] other")
    text = text.replace("float[n, q] present", "float[n, q] present, float[n, 3] same")
    text = text.replace("kept = Mul", "same = Identity(other)  kept = Mul")
    engine = await replace(SLIDING_MASKED, text=text).load(dry, tmp_path)
    async with engine.sequence() as sequence:
        first = first_step([3]) | {"other": np.ones((1, 3), "f")}
        generation = sequence.generate(first, **FED, steps=20)
        assert [y["next"].item() async for y in generation] == SLIDING_MASKED.tokens([3], 20)


async def test_a_range_whose_end_does_not_fit_in_memory_loads(tmp_path):
    text = """m (float[n, 1, 1024] x, float[n, p, 1024] past)
    => (float[n, 1024] y, float[n, q, 1024] present) {
        present = Concat<axis = 1>(past, x)  y = ReduceSum<keepdims = 0>(present, axis) }"""
    path = save(tmp_path, text, axis=np.array([1]))
    async with trt_async.open_harness(backend="dry-run", memory_limit=56 << 20) as harness:
        engine = await harness.load(
            path, axes={"n": (1, 1, 1), "p": (0, 8, 8191)}, state={"past": "present"}
        )
        async with engine.sequence() as sequence:
            for count in (1, 2, 3):
                assert (await sequence.infer({"x": np.ones((1, 1, 1024), "f")}))["y"][0, 0] == count
