"""Inputs that a sequence is given once, and ``initial`` on the GPU."""

from dataclasses import replace

import anyio
import numpy as np
import pytest

from tests.models import save
from tests.sequences.generators import CROSS, FED, MASKED, SLIDING, first_step
from tests.sequences.kinds import IN_PLACE, Checked
from tests.support import gather, logged, until
from trt_async import InvalidInput, InvalidModel, InvalidType
from trt_async.events import Unbatched
from trt_async.sequences.slots import SlotLayout

SCALED = """m (float[n, 4] x, float[n, 4] scale) => (float[n, 4] y) { y = Mul(x, scale) }"""
ONES = np.ones((1, 4), "f")


async def decode(engine, seed, initial=None, steps=12):
    async with engine.sequence(initial or CROSS.initial(seed)) as sequence:
        generation = sequence.generate(first_step([seed]), **FED, steps=steps)
        tokens = [outputs["next"].item() async for outputs in generation]
    assert tokens == CROSS.tokens([seed], steps, seed)


async def on_device(harness, folder, array):
    """As an encoder would give it."""
    kind = {"float32": "float", "int32": "int32"}[array.dtype.name]
    tensor = f"{kind}{list(array.shape)}"
    path = save(folder, f"m ({tensor} x) => ({tensor} y) {{ y = Abs(x) }}", "encoder.onnx")
    encoder = await harness.load(path)
    return (await encoder.infer({"x": array}, device_outputs=True))["y"]


async def test_constants_of_different_lengths_share_a_batch(harness, tmp_path, log):
    engine = await CROSS.load(harness, tmp_path, lanes=1)
    await gather(*(decode(engine, seed, steps=90) for seed in range(4)))
    assert max(engine.statistics().batches) > 1
    assert logged(harness, log, Unbatched) == []


@pytest.mark.parametrize(
    "change",
    [
        ("seen = Mul(keys, heads)", "seen = Identity(keys)"),
        ("Mul(keys, heads)", "Max(keys, heads)"),
    ],
)
async def test_they_are_not_padded_if_their_mask_hides_nothing(harness, tmp_path, log, change):
    engine = await replace(CROSS, text=CROSS.text.replace(*change)).load(harness, tmp_path, lanes=1)
    await gather(*(decode(engine, seed) for seed in (0, 1, 2, 8)))
    assert max(engine.statistics().batches) <= 2  # Only the seeds 1 and 8 give equal lengths.
    (notice,) = logged(harness, log, Unbatched)
    assert "only sequences whose constants are equally long" in notice.reason


async def test_a_new_sequence_sees_nothing_of_an_old_ones_constants(harness, tmp_path):
    engine = await CROSS.load(harness, tmp_path, lanes=1, max_sequences=1)
    for seed in (6, 0, 13, 7, 1):
        await decode(engine, seed, steps=1 + seed % 2)


async def test_a_running_sequence_keeps_its_row(dry, tmp_path, monkeypatch, paused):
    engine = await dry.load(save(tmp_path, SCALED), max_batch=4, constants=["scale"], lanes=1)
    await engine.warmup()
    sequences = [engine.sequence({"scale": ONES * i}) for i in range(1, 5)]
    copied, row = [], SlotLayout.row

    def noting(self, slot, *arguments, resident, **more):
        copied.extend([] if resident else [slot.sequence])
        return row(self, slot, *arguments, resident=resident, **more)

    async def step(order):
        async def one(index):
            assert (await sequences[index].infer({"x": ONES}))["y"][0, 0] == index + 1

        async with anyio.create_task_group() as tasks:
            with paused():  # They gather behind a request that belongs to no sequence.
                tasks.start_soon(engine.infer, {"x": ONES, "scale": ONES})
                await until(lambda: engine.statistics().running)
                for index in order:
                    tasks.start_soon(one, index)
                await until(lambda: engine.statistics().queued == 4)

    await step([0, 1, 2, 3])
    await step([0, 1, 2, 3])
    monkeypatch.setattr(SlotLayout, "row", noting)
    await step([3, 1, 0, 2])
    assert engine.statistics().batches[4][0] == 3
    assert copied == []


async def test_a_spare_row_is_given_constants_until_its_batch_has_some(dry, tmp_path, monkeypatch):
    engine = await dry.load(save(tmp_path, SCALED), max_batch=4, constants=["scale"], lanes=1)
    await engine.warmup()
    # The first step's time could otherwise send the second to another bucket.
    monkeypatch.setattr("trt_async.scheduling.engine.move_to_fastest", lambda batch: None)
    sequence, kept, spare_row = engine.sequence({"scale": ONES}), [], SlotLayout.spare_row

    def noting(self, like, *, resident):
        kept.append(resident)
        return spare_row(self, like, resident=resident)

    monkeypatch.setattr(SlotLayout, "spare_row", noting)
    for _ in range(2):
        await sequence.infer({"x": ONES})
    assert kept == [False, True]


async def test_an_encoders_outputs_go_straight_to_its_decoder(harness, tmp_path):
    engine = await CROSS.load(harness, tmp_path)
    given = CROSS.initial(4)
    initial = {name: await on_device(harness, tmp_path, x) for name, x in given.items()}
    await decode(engine, 4, initial)
    await decode(engine, 4, initial | {"cross.mask": given["cross.mask"]})


@pytest.mark.parametrize("model", [MASKED, SLIDING], ids=lambda model: model.name)
@pytest.mark.parametrize("where", ["host", "device"])
async def test_state_can_begin_from_either_side(harness, tmp_path, model, where):
    engine = await model.load(harness, tmp_path)
    past = np.float32([[25, 49, 81]]) - (model is MASKED)  # The terms of the tokens 5, 6 and 7.
    past = await on_device(harness, tmp_path, past) if where == "device" else past
    async with engine.sequence({"past": past}) as sequence:
        generation = sequence.generate(first_step([8], 3), **FED, steps=9)
        assert [y["next"].item() async for y in generation] == model.tokens([5, 6, 7, 8], 9)


async def test_a_cache_can_begin_on_the_device(harness, tmp_path):
    engine = await IN_PLACE.load(harness, tmp_path)
    cache = np.zeros((1, 1, 100, 4), "f")
    checked = Checked(IN_PLACE, None)
    cache[0, 0, :5], checked.done = checked.xs[:5], 5
    async with engine.sequence({"cache": await on_device(harness, tmp_path, cache)}) as sequence:
        checked.sequence = sequence
        await checked.step()


async def test_an_example_has_the_constants_too(harness, tmp_path):
    engine = await CROSS.load(harness, tmp_path, example=first_step([1, 2]) | CROSS.initial(3))
    await engine.warmup()
    await decode(engine, 5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cross.mask": None}, InvalidInput, r"lacks \['cross.mask'\]"),
        ({"hidden": ONES}, InvalidInput, r"names \['hidden'\], but the state and the constants"),
        ({"cross.mask": np.ones((1, 2), "i")}, InvalidInput, "one length, from 1 to 12, got"),
        ({"cross.mask": np.ones((2, 4), "i")}, InvalidInput, r"shape \(2, 4\), expected \(1, -1\)"),
        ({"cross.mask": ONES}, InvalidType, "has the type float32, expected int32"),
        (
            {"cross.mask": np.ones((1, 13), "i"), "cross.keys": np.ones((1, 2, 13), "f")},
            InvalidInput,
            "one length, from 1 to 12, got",
        ),
    ],
)
async def test_wrong_constants_are_refused(dry, tmp_path, change, error, message):
    engine = await CROSS.load(dry, tmp_path)
    initial = {name: x for name, x in (CROSS.initial(3) | change).items() if x is not None}
    with pytest.raises(error, match=message):
        engine.sequence(initial)
    assert engine.statistics().sequences == 0


@pytest.mark.parametrize(
    ("constants", "error", "message"),
    [
        ("cross.*", InvalidType, "constants is a list of str"),
        (["encoder.*"], InvalidInput, r"constants names \['encoder.\*'\]"),
        (["past"], InvalidInput, r"constants names \['past'\]"),
        (["*"], InvalidInput, "but a step needs an input"),
        (["cross.*", "ids"], InvalidModel, "one range of lengths"),
    ],
)
async def test_what_cannot_be_constant_is_refused_at_load(dry, tmp_path, constants, error, message):
    with pytest.raises(error, match=message):
        await CROSS.load(dry, tmp_path, constants=constants)


async def test_a_constant_that_mixes_rows_is_refused(dry, tmp_path):
    text = SCALED.replace("y = Mul(x, scale)", "all = ReduceSum(scale)  y = Mul(x, all)")
    with pytest.raises(InvalidModel, match="depends on"):
        await dry.load(save(tmp_path, text), max_batch=4, constants=["scale"])


@pytest.mark.parametrize("largest", ["weights", "flags"])
async def test_data_of_a_masks_shape_is_not_taken_for_one(dry, tmp_path, largest):
    text = f"""m (float[n, 1] x, float[n, s] weights, float[n, s] flags) => (float[n, 1] y) {{
        shown = Mul(weights, flags)  sum = ReduceSum(shown, axis)  most = ReduceMax({largest}, axis)
        scaled = Mul(x, sum)  y = Add(scaled, most) }}"""
    path, given = save(tmp_path, text, axis=np.array([1])), np.float32([[-5, -3]])
    options = {"axes": {"s": (1, 2, 8)}, "max_batch": 2, "constants": ["weights", "flags"]}
    engine = await dry.load(path, **options)
    async with engine.sequence({"weights": given, "flags": given}) as sequence:
        assert (await sequence.infer({"x": ONES[:, :1]}))["y"].item() == 25 + 9 - 3
