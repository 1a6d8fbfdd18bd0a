"""An output that is a fraction or a multiple of the padded axis is cut back to its true shape."""

import contextlib
import random

import numpy as np
import onnxruntime
import pytest

from tests.models import save
from tests.support import gather
from trt_async import InvalidModel, LengthBuckets
from trt_async.checks.strides import find_strides
from trt_async.tensors.padding import cut

LENGTHS = LengthBuckets(2, [64, 128], {"x": 0})
AXES = {"t": (20, 64, 160)}
WEIGHTS = {
    "wide": np.linspace(-1, 2, 10, dtype="f").reshape(1, 1, 10),
    "narrow": np.array([[[1, -2, 3]]], "f"),
    "four": np.ones((1, 1, 4), "f"),
    "thrice": np.array([1, 1, 3], "f"),
    "uneven": np.array([1, 1, 0.4], "f"),
    "start": np.array([0]),
    "most": np.array([50]),
    "last": np.array([2]),
    "flat": np.array([0, 1, -1]),
}


def model(folder, body, channels=1):
    text = f"m (float[n, {channels}, t] x) => (float[n, 1, u] y) {{ {body} }}"
    return save(folder, text, **{name: x for name, x in WEIGHTS.items() if name in body})


@pytest.mark.parametrize("device_outputs", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv <strides = [5]> (x, wide)",
        "h = Conv <strides = [5]> (x, wide)  y = Conv <strides = [2]> (h, narrow)",
        "y = Conv <strides = [2], pads = [1, 1]> (x, narrow)",
        "h = MaxPool <kernel_shape = [4], strides = [4]> (x)  y = Resize(h, , thrice)",
    ],
)
async def test_each_length_gets_the_answer_that_it_gets_alone(
    harness, tmp_path, body, device_outputs
):
    path = model(tmp_path, body)
    engine = await harness.load(path, max_batch=4, axes=AXES, lengths=LENGTHS, lanes=1)
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    requests = [{"x": random.random((1 + t % 2, 1, t), "f")} for t in [*range(20, 131), 160]]
    answers = await gather(*(engine.infer(r, device_outputs=device_outputs) for r in requests))
    for inputs, outputs in zip(requests, answers, strict=True):
        (expected,) = session.run(None, inputs)
        np.testing.assert_allclose(np.asarray(outputs["y"]), expected, atol=0.02, strict=True)
    assert engine.statistics().executions < 70


@pytest.mark.parametrize("body", ["y = Resize(x, , uneven)", "y = Slice(x, start, most, last)"])
async def test_an_output_that_grows_in_irregular_steps_is_refused(dry, tmp_path, body):
    with pytest.raises(InvalidModel, match=r"padding cannot be cut from output 'y'.*regular steps"):
        await dry.load(model(tmp_path, body), max_batch=4, axes=AXES, lengths=LENGTHS)


async def test_a_window_that_reaches_the_padding_only_at_even_lengths_is_found(dry, tmp_path):
    path = model(tmp_path, "h = Exp(x)  y = Conv <strides = [2], pads = [1, 1]> (h, four)")
    lengths = LengthBuckets(2, [64, 128], {"x": 0})
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await dry.load(path, max_batch=2, axes={"t": (21, 64, 128)}, lengths=lengths)


async def test_lengths_below_those_of_the_trials_are_cut_rightly(dry, tmp_path):
    path = model(tmp_path, "y = Conv <strides = [3], pads = [1, 1]> (x, four)")
    lengths = LengthBuckets(2, [7], {"x": 0})
    engine = await dry.load(path, axes={"n": (1, 1, 1), "t": (2, 4, 7)}, lengths=lengths)
    answers = [await engine.infer({"x": np.ones((1, 1, t), "f")}) for t in range(2, 8)]
    assert [outputs["y"].shape[2] for outputs in answers] == [1, 1, 1, 2, 2, 2]


def test_strides_that_are_accepted_are_right_for_every_length():
    draw, accepted = random.Random(0), 0

    def layer():
        stride, scale = draw.randint(1, 5), draw.choice([0.4, 0.75, 1.5, 2, 4])
        lost, most = draw.randint(0, 2 * stride), draw.choice([20, 100])
        convolutions = [lambda t: (t - lost) // stride + 1] * 4
        return draw.choice([*convolutions, lambda t: int(t * scale), lambda t: min(t, most)])

    for _ in range(3000):
        layers, size = [layer() for _ in range(draw.randint(1, 3))], draw.choice([8, 16, 50, 100])

        def shapes_at(length, layers=layers):
            for each in layers:
                if (length := each(length)) < 1:
                    return None
            return {"y": (length,)}

        taken = [length for length in range(1, size) if shapes_at(length)]
        tried = [length for length in (3, 10, 34, size - 1) if length in taken]
        seen = [(length, shapes_at(length), size, shapes_at(size)) for length in tried]
        with contextlib.suppress(InvalidModel):
            strides = find_strides(seen, shapes_at, 1).get("y", ()) if seen else ()
            for length in taken:
                assert cut(shapes_at(size)["y"], strides, length, size) == shapes_at(length)["y"]
            accepted += 1
    assert accepted > 2000


async def test_an_output_whose_shape_depends_on_the_data_needs_no_cut(dry, tmp_path):
    text = "m (float[1, t] x) => (int64[2, found] y) { h = Relu(x)  y = NonZero(h) }"
    lengths = LengthBuckets(1, [8], {"x": 0})
    engine = await dry.load(save(tmp_path, text), axes={"t": (1, 4, 8)}, lengths=lengths)
    y = (await engine.infer({"x": np.array([[1, -1, 2]], "f")}))["y"]
    assert y.tolist() == [[0, 0], [0, 2]]


async def test_an_output_whose_growth_depends_on_another_axis_is_refused(dry, tmp_path):
    path = model(tmp_path, "z = Transpose <perm = [0, 2, 1]> (x)  y = Reshape(z, flat)", "c")
    with pytest.raises(InvalidModel, match="depends on another dynamic axis"):
        await dry.load(path, max_batch=4, axes=AXES | {"c": (1, 1, 3)}, lengths=LENGTHS)
