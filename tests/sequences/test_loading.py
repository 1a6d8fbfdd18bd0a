"""What ``load`` finds out about state, and the models that it refuses."""

import numpy as np
import pytest

from tests.sequences.kinds import FIXED, IN_PLACE, MASKED, UNMASKED, Checked, positions
from tests.support import logged
from trt_async import InvalidInput, InvalidModel, InvalidType, LengthBuckets
from trt_async.events import CacheUsed

LATER = "later = Add(at, one)  updated = "
PREFILL, DECODE = ((1, 1, 4), (1, 8, 4), (4, 80, 4)), ((1, 1, 4), (4, 1, 4), (4, 1, 4))


def edited(kind, *changes):
    text = kind.text
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state": {"gone": "present"}}, InvalidInput, r"state names \['gone'\]"),
        ({"state": {"past": "gone"}}, InvalidInput, "pairs input 'past' with 'gone'"),
        ({"state": {"past": "y"}}, InvalidInput, "cannot become input 'past'"),
        ({"state": ["past"]}, InvalidType, "state is {input: output}"),
        ({"state": None}, InvalidInput, "mask names an input of a model with state="),
        ({"mask": "past"}, InvalidInput, r"could be one are \['x', 'mask'\]"),
        ({"mask": "x"}, InvalidModel, r"must be \[batch, positions\]"),
        ({"max_sequences": 0}, InvalidInput, "max_sequences"),
        ({"lengths": LengthBuckets(1, [8], {"x": 0})}, InvalidInput, "cannot go with state"),
    ],
)
async def test_a_wrong_option_is_named(dry, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        await MASKED.load(dry, tmp_path, **options)


async def test_an_engine_with_no_state_has_no_sequences(dry, double):
    with pytest.raises(InvalidInput, match="load the model with state="):
        (await dry.load(double, max_batch=2)).sequence()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            FIXED,
            ("out_sum = Add(in_sum, x)", "all = CumSum(in_sum, first)  out_sum = Add(all, x)"),
            "output 'y' cannot be batched",
        ),
        (
            FIXED,  # No output shows it until a third step.
            (
                *("out_sum = Add(in_sum, x)", "all = CumSum(in_sum, first) out_sum = Add(all, x)"),
                *("Add(in_all, out_sum)", "Add(in_all, in_sum)"),
            ),
            "output 'out_sum' cannot be batched",
        ),
        (
            MASKED,
            ("kept = Mul(restored, wide)", "any = Max(wide, unit)  kept = Mul(restored, any)"),
            "mask 'mask' does not hide padding from output 'y'",
        ),
        (
            MASKED,  # It counts positions from the start of the past.
            (
                "sums = CumSum(kept, first)",
                "any = Max(wide, unit)  at = CumSum(any, first)  sums = Mul(kept, at)",
            ),
            "Export it with position_ids",
        ),
        (
            MASKED,
            ("real = Cast<to = 1>(mask)", "top = Gather(mask, zero)  real = Cast<to = 1>(top)"),
            "depends on how far the other sequences have got",
        ),
        (
            FIXED,  # Every row takes the count of steps from the first.
            (
                *("Add(in_sum, x)", "Add(in_sum, unit)  at = Gather<axis = 1>(in_sum, zero)"),
                *("out_sum =", "unit = Constant<value_float = 1.0>()  out_sum ="),
                *("out_all = Add(in_all, out_sum)", "new = Add(at, x)  out_all = Add(in_all, new)"),
            ),
            "depends on how far the other sequences have got",
        ),
        (
            IN_PLACE,
            ("updated = TensorScatter(cache, new, at)", LATER + "TensorScatter(cache, new, later)"),
            "no input could be found that says where it is written",
        ),
        (UNMASKED, ("(past, new)", "(new, past)"), "may only be appended to"),
        (
            UNMASKED,
            (
                "present = Concat<axis = 0>(past,",
                "old = Neg(past)  present = Concat<axis = 0>(old,",
            ),
            "may only be appended to",
        ),
    ],
)
async def test_state_that_would_give_wrong_answers_is_refused(
    harness, tmp_path, kind, changes, message
):
    with pytest.raises(InvalidModel, match=message):
        await kind.load(harness, tmp_path, edited(kind, *changes))


async def test_state_that_grows_needs_a_range(dry, tmp_path):
    with pytest.raises(InvalidModel, match="grows on axis 0, but that has only the size 3"):
        await UNMASKED.load(dry, tmp_path, axes={"t": (1, 1, 8), "p": (3, 3, 3)})


async def test_a_past_that_cannot_be_empty_starts_as_masked_padding(harness, tmp_path):
    axes = MASKED.options["axes"] | {"p": (2, 8, 99), "total": (3, 9, 100)}
    checked = Checked(MASKED, (await MASKED.load(harness, tmp_path, axes=axes)).sequence())
    for count in (63, 1, 1):
        await checked.step(count)


async def test_a_cache_gets_its_mask_from_the_position(harness, tmp_path):
    text = edited(
        IN_PLACE,
        *("int64[n] at,", "int64[n] at, bool[n, 100] mask,"),
        "weighted = Mul(updated, ramp)",
        """real = Cast<to = 1>(mask)  rows = Unsqueeze(real, one)  last = Constant<value_ints=[3]>()
        wide = Unsqueeze(rows, last)  more = Add(updated, ramp)  weighted = Mul(more, wide)""",
    )
    sequence = (await IN_PLACE.load(harness, tmp_path, text, mask="mask")).sequence()
    xs = positions(100)
    for start, end in ((0, 5), (5, 6), (6, 7), (3, 4), (4, 84), (84, 99), (99, 100)):
        y = (await sequence.infer(IN_PLACE.step(xs[start:end], start)))["y"]
        np.testing.assert_array_equal(y[0], xs[:end].sum(0) + end * (end + 1) / 2)
    unmasked = text.replace("Mul(more, wide)", "Add(more, wide)")
    with pytest.raises(InvalidModel, match="does not hide padding"):
        await IN_PLACE.load(harness, tmp_path, unmasked, mask="mask")


async def test_a_cache_that_keeps_its_own_position_is_not_overrun(harness, tmp_path):
    text = """m (float[n, 1, 1, 4] x, int64[n] at, float[n, 1, 8, 4] cache)
        => (float[n, 4] y, int64[n] next, float[n, 1, 8, 4] updated) {
        updated = TensorScatter(cache, x, at)  next = Add(at, one)
        y = ReduceSum<keepdims = 0>(updated, both) }"""
    state = {"cache": "updated", "at": "next"}
    engine = await IN_PLACE.load(harness, tmp_path, text, state=state, axes=None)
    sequence, step = engine.sequence(), {"x": np.ones((1, 1, 1, 4), "f")}
    assert [(await sequence.infer(step))["y"][0, 0] for _ in range(8)] == [*range(1, 9)]
    with pytest.raises(InvalidInput, match="has only 8"):
        await sequence.infer(step)
    with pytest.raises(InvalidInput, match="no telling when that is full"):
        engine.sequence({"at": np.array([7])})


async def test_an_example_is_a_step_and_the_findings_are_cached(harness, tmp_path, kind, log):
    example = kind.step(positions(5 if kind.longest else 1), 0)
    for _ in range(2):
        engine = await kind.load(harness, tmp_path, example=example)
        await Checked(kind, engine.sequence()).step()
        assert engine.statistics().replays == 1 or kind is MASKED
    used = [e.outcome for e in logged(harness, log, CacheUsed) if e.what == "checks"]
    assert used == ["miss", "hit"]


async def test_precision_goes_with_state(harness, tmp_path):
    checked = Checked(MASKED, (await MASKED.load(harness, tmp_path, precision="fp16")).sequence())
    for count in (3, 1):
        await checked.step(count)


async def test_precision_leaves_a_cache_in_place(harness, tmp_path):
    checked = Checked(
        IN_PLACE, (await IN_PLACE.load(harness, tmp_path, precision="fp16")).sequence()
    )
    await checked.step(2)
    assert checked.sequence.max_length == 100


@pytest.mark.parametrize("kind", [MASKED, IN_PLACE], ids=lambda kind: kind.name)
async def test_another_dynamic_axis_is_not_taken_for_the_steps_length(harness, tmp_path, kind):
    text = edited(
        kind,
        *("m (", "m (float[n, e, 4] encoded, ", " y = ReduceSum", " own = ReduceSum"),
        *(") }", ")  other = ReduceSum<keepdims = 0>(encoded, one)  y = Add(own, other) }"),
    )
    engine = await kind.load(harness, tmp_path, text, axes=kind.options["axes"] | {"e": (1, 1, 80)})
    checked = Checked(kind, engine.sequence())
    for count in (3, 1):
        inputs = checked.inputs(count) | {"encoded": np.zeros((1, 7, 4), "f")}
        checked.took(await checked.sequence.infer(inputs), count)
    assert checked.sequence.length == 4


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize("kind", [MASKED, IN_PLACE], ids=lambda kind: kind.name)
async def test_prompts_and_later_steps_may_have_profiles_of_their_own(
    harness, tmp_path, kind, with_example
):
    decode, prefill = {"x": DECODE}, {"x": PREFILL}
    if kind is MASKED:
        decode |= {"past": ((1, 1, 4), (4, 8, 4), (4, 99, 4)), "mask": ((1, 2), (4, 9), (4, 100))}
        prefill |= {"past": ((1, 0, 4), (1, 0, 4), (4, 0, 4)), "mask": ((1, 1), (1, 8), (4, 80))}
    else:
        prefill |= {"at": ((1,), (1,), (4,))}
    example = kind.step(positions(60), 0) if with_example else None
    engine = await kind.load(
        harness, tmp_path, axes=None, shapes=[decode, prefill], example=example
    )
    checked = Checked(kind, engine.sequence())
    for count in (5, 1, 1):
        await checked.step(count)
    assert (checked.sequence.length, checked.sequence.max_length) == (7, 100)


async def test_an_example_may_be_long_or_all_zeros(dry, tmp_path, kind):
    example = kind.step(np.zeros((80 if kind.longest else 1, 4), "f"), 0)
    await Checked(kind, (await kind.load(dry, tmp_path, example=example)).sequence()).step()


async def test_state_that_grows_by_no_axis_of_the_step_is_refused(dry, tmp_path):
    text = edited(UNMASKED, "(past, new)", "(past, new, new)")
    with pytest.raises(InvalidModel, match="must be constant, or the size of one of its axes"):
        await UNMASKED.load(dry, tmp_path, text)


async def test_a_model_that_takes_positions_in_pairs_is_not_taken_to_add_two(harness, tmp_path):
    in_pairs = """pairs = Constant<value_ints = [0, -1, 8]>()  joined = Reshape(x, pairs)
        singly = Constant<value_ints = [0, -1, 4]>()  same = Reshape(joined, singly)
        new = Unsqueeze(same, one)"""
    text = edited(IN_PLACE, "new = Unsqueeze(x, one)", in_pairs)
    engine = await IN_PLACE.load(harness, tmp_path, text, axes={"t": (2, 2, 80)})
    checked = Checked(IN_PLACE, engine.sequence())
    await checked.step(6)
    assert checked.sequence.length == 6
    with pytest.raises(InvalidInput, match="positions 90 to 109"):
        await checked.sequence.infer(IN_PLACE.step(positions(20), 90))
