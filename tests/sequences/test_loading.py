"""What ``load`` finds out about state, and the models that it refuses."""

import numpy as np
import pytest

from tests.sequences.kinds import FIXED, IN_PLACE, MASKED, UNMASKED, Checked, positions
from tests.support import logged
from trt_async import InvalidInput, InvalidModel, InvalidType, LengthBuckets
from trt_async.events import CacheUsed

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])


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
            "depends on the other rows",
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
