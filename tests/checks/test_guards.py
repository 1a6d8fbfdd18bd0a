"""Each rule of the trials, on a function that stands in for a model and needs just that rule."""

import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from trt_async import InferenceError, InvalidModel, LengthBuckets, OutOfMemory
from trt_async.checks.comparison import masked
from trt_async.checks.fill import check_fill
from trt_async.checks.precision import check_precision
from trt_async.checks.probe import Probe, Unproven, Unsound
from trt_async.checks.rows import check_rows
from trt_async.checks.samples import Samples, shapes_of
from trt_async.checks.strides import find_strides
from trt_async.models.signature import Signature, TensorSpec

BUCKET = LengthBuckets(1, [16], {"x": 0})


def probe(function, dtype="f", example=None, limits=None, **others):
    """``function`` takes ``x`` of ``[n, t]``, and any others, which are given as their types."""
    specs = {"x": TensorSpec("x", np.dtype(dtype), (-1, -1))}
    ranges = {"x": ((1, 1), (1, 8), (1024, 16))}
    for name, (kind, shape) in others.items():
        specs[name] = TensorSpec(name, np.dtype(kind), shape)
        ranges[name] = tuple(bound[: len(shape)] for bound in ranges["x"])

    def run(inputs):
        return {"y": np.array(function(**inputs))}

    signature = Signature(specs, {"y": replace(specs["x"], name="y")}, (ranges,))
    samples = Samples(specs, example, limits or {}, BUCKET.fill)
    return Probe(signature, 2.0**-23, run, lambda inputs: shapes_of(run(inputs)), samples)


def only_if(condition, y):
    if not condition:
        raise InferenceError("it is not taken")
    return y


def test_any_two_places_hold_different_rows_at_some_time():
    batches = []
    check_rows(probe(lambda x: batches.append(x[:, 0]) or x), 512)
    by_place = np.array([batch for batch in batches if len(batch) == 512]).T
    assert len(np.unique(by_place, axis=0)) == 512


def test_each_row_meets_each_other_one_in_a_small_batch():
    pairs = set()
    check_rows(probe(lambda x: pairs.add(frozenset(x[:, 0].tolist())) or x), 2)
    assert sum(len(pair) == 2 for pair in pairs) >= 18  # Of 21.


@pytest.mark.parametrize(
    ("takes", "reason"),
    [
        (lambda x: len(x) < 64, "it fails for 64 rows"),
        (lambda x: (x == x[0]).all(), "it fails whenever its rows differ"),
    ],
)
def test_a_largest_batch_that_fails_has_shown_nothing(takes, reason):
    with pytest.raises(Unproven, match=reason):
        check_rows(probe(lambda x: only_if(takes(x), x)), 64)


def test_a_smaller_batch_may_fail_but_may_not_go_untried_for_want_of_memory():
    def short(x):
        if len(x) == 2:
            raise OutOfMemory("no room")
        return x

    assert check_rows(probe(lambda x: only_if(len(x) != 2, x)), 4).rows == 4
    with pytest.raises(OutOfMemory):
        check_rows(probe(short), 4)


def test_a_model_need_not_take_its_opt_shape_if_it_takes_the_example():
    example = {"x": np.ones((1, 5), "f")}
    assert check_rows(probe(lambda x: only_if(x.shape[1] == 5, x), example=example), 2).rows == 2


def test_an_axis_that_depends_on_the_data_cannot_be_split_by_row():
    model = replace(probe(lambda x: x), output_shapes=lambda inputs: {"y": (len(inputs["x"]), -1)})
    with pytest.raises(InvalidModel, match=r"its shape is \(1, -1\)"):
        check_rows(model, 2)


def test_only_the_last_bits_may_follow_a_rows_neighbours():
    def moved_by(share):
        return probe(lambda x: x * np.float32(1 + share * (x != x[0]).any()))

    assert check_rows(moved_by(2.0**-23), 2).rows == 2
    with pytest.raises(Unsound, match="the other rows"):
        check_rows(moved_by(2.0**-19), 2)


@pytest.mark.parametrize("seed", range(5))
def test_a_coin_is_seen_to_be_random(seed):
    random = np.random.default_rng(seed)
    model = probe(lambda x: x[:, :1] + random.integers(2, size=(len(x), 1)).astype("f"))
    assert check_rows(model, 2).rows == 2


def test_noise_is_not_blamed_on_the_fill():
    """Ids are not nudged, so nothing else would excuse it."""
    random = np.random.default_rng(0)
    model = probe(lambda x: x + random.random(x.shape, "f"), "q", limits={"x": 99})
    assert check_fill(model, BUCKET, batched=True)


@pytest.mark.parametrize("dtype", ["q", "B"])
def test_a_tie_that_other_ids_or_pixels_do_not_have_is_no_fault(dtype):
    example = {"x": np.arange(10, 18, dtype=dtype)[None]}

    def tied(x):
        return x.astype("f") + 9 * (len(x) > 1) * (x == example["x"]).all(1, keepdims=True)

    assert check_rows(probe(tied, dtype, example, {"x": 9999} if dtype == "q" else {}), 2).rows == 2


def test_a_fault_survives_the_smallest_nudge_that_pixels_can_take():
    def leaky(x):
        return x.sum(1, "f", keepdims=True) + 1000 * len(x)

    with pytest.raises(Unsound, match="the number of rows"):
        check_rows(probe(leaky, "B"), 2)


@pytest.mark.parametrize(("others", "is_masked"), [(5, True), (500, False), (0, False)])
def test_a_low_score_is_masked_only_if_it_dwarfs_the_others(others, is_masked):
    y = np.array([-1e4, others], "f")
    assert masked(y, y).tolist() == [is_masked, False]


def test_a_model_that_takes_only_multiples_is_tried_at_both_ends_of_a_bucket():
    lengths = set()
    model = probe(lambda x: only_if(x.shape[1] % 2 == 0, lengths.add(x.shape[1]) or x))
    check_fill(replace(model, output_shapes=lambda i: {"y": i["x"].shape}), BUCKET, batched=True)
    assert {4, 14} <= lengths


def test_a_bucket_in_which_no_length_runs_has_shown_nothing():
    with pytest.raises(Unproven, match="lengths cannot be shown"):
        check_fill(probe(lambda x: only_if(x.shape[1] == 16, x)), BUCKET, batched=True)


def test_the_fill_is_not_judged_on_inputs_that_round_wildly():
    model = probe(lambda x: x * np.float32(x.shape[1] if np.abs(x).max() > 100 else 1))
    assert check_fill(model, BUCKET, batched=True)


def test_a_setting_may_not_change_how_an_output_follows_the_length():
    model = probe(lambda x, halve: x[:, :: 1 + int(halve)], halve=("?", ()))
    with pytest.raises(InvalidModel, match="follow the length in another way"):
        check_fill(model, BUCKET, batched=True)


@pytest.mark.parametrize(
    "size_at",
    [
        lambda t: (t // 2 + (t == 47),),  # One step in the middle comes early.
        lambda t: (t // 2 + (t == 125),),  # So does one near the end.
        lambda t: (2 * t - (t == 127),),
        lambda t: (t,) * (t < 100),  # The axis is gone once it is padded.
    ],
)
def test_one_irregular_step_is_found(size_at):
    def shapes_at(length):
        return {"y": size_at(length)}

    with pytest.raises(InvalidModel, match="regular steps"):
        find_strides([(3, shapes_at(3), 128, shapes_at(128))], shapes_at, 1)


def test_made_up_ids_are_never_the_fill():
    """A model may take the fill for the end of its row, and then rightly ignore what follows."""
    samples = probe(None, "q", limits={"x": 3}).samples
    drawn = [next(s.candidates)["x"] for s in samples.spanning({"x": (9, 9)}, by_row=False)]
    assert all(x.all() for x in drawn[:3])


def test_a_mask_or_a_length_under_another_name_is_never_empty():
    model = probe(None, valid=("q", (-1, -1)), count=("q", (-1,)))
    shapes = {"x": (50, 2), "valid": (50, 2), "count": (50,)}
    for sample in itertools.islice(model.samples.spanning(shapes, by_row=False), 3):
        inputs = next(sample.candidates)
        assert (inputs["valid"][:, 0].all(), inputs["count"].all()) == (True, True)


def test_masks_of_different_lengths_share_a_batch():
    lengths = set()
    model = probe(lambda x, mask: lengths.update(mask.sum(1).tolist()) or x, mask=("q", (-1, -1)))
    check_rows(model, 2)
    assert lengths > {0, 8}


@pytest.mark.parametrize(
    ("takes", "example"),
    [
        (lambda ids: (ids < 2).all() and not ids.all(), None),
        (lambda ids: (ids == 1).all(), None),
        (lambda ids: (ids == 77).all(), {"x": np.ones((1, 8), "f"), "ids": np.full((1, 8), 77)}),
    ],
)
def test_made_up_floats_are_tried_even_if_made_up_integers_are_refused(takes, example):
    def shifted(x, ids):
        return only_if(takes(ids), x + (x.min() < -100))

    model = probe(shifted, example=example, ids=("q", (-1, -1)))
    with pytest.raises(Unsound, match="the other rows"):
        check_rows(model, 2)


def test_an_example_is_tried_as_it_is_if_what_look_like_its_lengths_are_not():
    example = {"x": np.ones((1, 7), "f"), "speaker": np.array([7])}
    model = probe(
        lambda x, speaker: only_if((speaker == 7).all(), x), "f", example, speaker=("q", (-1,))
    )
    assert check_fill(model, BUCKET, batched=True)


def test_an_empty_example_does_not_stop_the_fill_from_being_checked():
    model = probe(lambda x: x, example={"x": np.ones((1, 0), "f")})
    assert check_fill(model, BUCKET, batched=True)


def test_a_model_may_take_fewer_ids_than_its_table_has():
    model = probe(lambda x: only_if(x.max() < 2, x), "q", limits={"x": 99})
    assert check_rows(model, 2).rows == 2


def test_a_harmful_fill_is_named_although_a_nudge_changes_the_outputs_shape():
    model = probe(lambda x: x.mean(1, keepdims=True).repeat(2 + hash(float(x[0, 0])) % 997 % 3, 1))
    with pytest.raises(Unsound, match="the fill changes"):
        check_fill(replace(model, output_shapes=lambda _: {"y": (1, -1)}), BUCKET, batched=True)


def convert(original, converted):
    others = SimpleNamespace(original=lambda: contextlib.nullcontext(probe(original)))
    return check_precision(probe(converted), others, "fp16", None, {"y"}, batched=True)


def test_a_conversion_may_not_change_a_shape_that_does_not_depend_on_the_data():
    with pytest.raises(InvalidModel, match=r"'y' is \(1, 9\) and not \(1, 8\)"):
        convert(lambda x: x, lambda x: np.pad(x, [(0, 0), (0, 1)]))


def test_labels_are_judged_by_how_many_change_and_not_by_how_far():
    labels = np.arange(100)[None] % 10

    def changed(count):
        return lambda x: np.where(np.arange(100) < count, 999, labels)

    assert convert(lambda x: labels, changed(4))
    with pytest.raises(InvalidModel, match=r"relative error of 0\.06"):
        convert(lambda x: labels, changed(6))
