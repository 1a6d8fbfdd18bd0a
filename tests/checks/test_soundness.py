"""Batching and padding are refused, at load, for any model whose answers they would change."""

import numpy as np
import pytest

from tests.models import ROWS, rows, save
from tests.support import gather
from trt_async import InvalidInput, InvalidModel, InvalidType, LengthBuckets

CONSTANTS = {
    "zero": np.array(0),
    "first": np.array([0]),
    "second": np.array([1]),
    "eight": np.array([8]),
    "one": np.array(1),
    "huge": np.array(500, "f"),
    "tiny": np.array(1e-3, "f"),
}
ROW_COUNT = "shape = Shape(x)  n = Gather(shape, zero)"
PLACES = f"{ROW_COUNT}  places = Range(zero, n, one)  column = Unsqueeze(places, second)"
OTHER_ROWS, PLACE, SIZE = "the other rows", "its place", "the number of rows"

DEPENDENT = {
    "running sum": ("y = CumSum(x, zero)", OTHER_ROWS),
    "running sum, backwards": ("y = CumSum <reverse = 1> (x, zero)", OTHER_ROWS),
    "centred rows": ("mean = ReduceMean(x, first)  y = Sub(x, mean)", OTHER_ROWS),
    "one scale": ("top = ReduceMax(x)  y = Div(x, top)", OTHER_ROWS),
    "softmax over rows": ("y = Softmax <axis = 0> (x)", OTHER_ROWS),
    "a faint leak": ("s = ReduceMean(x, first)  t = Mul(s, tiny)  y = Add(x, t)", OTHER_ROWS),
    "only beside large rows": (
        "s = ReduceSum(x)  over = Greater(s, huge)  minus = Neg(x)  y = Where(over, minus, x)",
        OTHER_ROWS,
    ),
    "only beside negative rows": (
        "low = ReduceMin(x)  floor = Min(low, tiny)  minus = Neg(floor)  "
        "shift = Relu(minus)  y = Add(x, shift)",
        OTHER_ROWS,
    ),
    "only eight rows apart": (
        f"{PLACES}  far = GreaterOrEqual(column, eight)  head = Gather(x, first)  "
        "y = Where(far, head, x)",
        OTHER_ROWS,
    ),
    "a position code": (f"{PLACES}  code = Cast <to = 1> (column)  y = Add(x, code)", PLACE),
    "a share of the batch": (f"{ROW_COUNT}  count = Cast <to = 1> (n)  y = Div(x, count)", SIZE),
}


def model(folder, body, signature="(float[n, 4] x) => (float[n, 4] y)", **weights):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return save(folder, f"m {signature} {{ {body} }}", **used, **weights)


@pytest.mark.parametrize("kind", DEPENDENT)
async def test_rows_that_depend_on_their_batch_are_refused(harness, tmp_path, kind):
    body, cause = DEPENDENT[kind]
    path = model(tmp_path, body)
    with pytest.raises(InvalidModel, match=f"'y' cannot be batched: .* depends on {cause}"):
        await harness.load(path, ROWS, max_batch=16)
    assert harness.statistics().live_bytes == 0


async def test_without_max_batch_such_a_model_is_right(harness, tmp_path):
    engine = await harness.load(model(tmp_path, DEPENDENT["running sum"][0]), ROWS)
    inputs = [rows(1 + seed % 5, seed) for seed in range(20)]
    for x, y in zip(inputs, await gather(*(engine.infer({"x": x}) for x in inputs)), strict=True):
        np.testing.assert_allclose(y["y"], x.cumsum(axis=0), rtol=1e-5)


async def test_the_output_that_depends_on_other_rows_is_the_one_named(harness, tmp_path):
    signature = "(int32[n] x) => (int32[n] twice, int32[n] total)"
    path = model(tmp_path, "twice = Add(x, x)  total = CumSum(x, zero)", signature)
    with pytest.raises(InvalidModel, match="output 'total' cannot be batched"):
        await harness.load(path, max_batch=4)


async def test_detections_that_look_like_rows_are_refused(dry, tmp_path):
    path = save(
        tmp_path,
        """m (float[n, 1, 4] boxes, float[n, 1, 1] scores) => (int64[n, 3] y) {
            y = NonMaxSuppression(boxes, scores, most, iou, floor) }""",
        most=np.array([9]),
        iou=np.array([0.5], "f"),
        floor=np.array([0], "f"),
    )
    with pytest.raises(InvalidModel, match="output 'y' cannot be"):
        await dry.load(path, max_batch=4)


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Softmax <axis = 1> (x)", "float[n, 4]"),
        ("y = Log(x)", "float[n, 4]"),
        ("y = ArgMax <axis = 1> (x)", "int64[n, 1]"),
        ("y = CumSum(x, one)", "float[n, 4]"),
    ],
)
async def test_independent_rows_are_accepted(harness, tmp_path, body, output):
    path = model(tmp_path, body, f"(float[n, 4] x) => ({output} y)")
    engine = await harness.load(path, ROWS, max_batch=8)
    assert (engine.statistics().executions, engine.statistics().lanes) == (0, 1)


async def test_a_model_that_never_answers_the_same_twice_is_accepted(dry, tmp_path):
    path = model(tmp_path, "noise = RandomUniformLike(x)  y = Add(x, noise)")
    assert (await dry.load(path, ROWS, max_batch=8)).ready


LOOKUP = "(int64[n] x) => (float[n] y)"
OFFSET = {"table": np.arange(10, dtype="f"), "offset": np.array(1000), "code": np.array(1001)}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("i = Sub(x, offset)  y = Gather(table, i)", "it fails"),
        ("i = Sub(x, offset)  f = Cast <to = 1> (i)  y = Sqrt(f)", "output 'y' is all NaN"),
        ("i = Equal(x, code)  y = Cast <to = 1> (i)", "its outputs never change"),
    ],
)
async def test_a_check_that_cannot_be_run_is_no_pass_and_an_example_lets_it_run(
    dry, tmp_path, body, reason
):
    path = model(tmp_path, body, LOOKUP, **OFFSET)
    with pytest.raises(InvalidModel, match=rf"(?s)on made-up inputs, {reason}.*example="):
        await dry.load(path, max_batch=8)
    engine = await dry.load(path, max_batch=8, lanes=1, example={"x": np.array([1001])})
    await engine.warmup()
    assert engine.statistics().graphs == 4
    assert (await engine.infer({"x": np.array([1001])}))["y"].tolist() == [1]


async def test_an_example_does_not_excuse_rows_that_depend_on_each_other(dry, tmp_path):
    body = "i = Sub(x, offset)  found = Gather(table, i)  y = CumSum(found, zero)"
    with pytest.raises(InvalidModel, match="'y' cannot be batched"):
        await dry.load(
            model(tmp_path, body, LOOKUP, **OFFSET), max_batch=8, example={"x": np.array([1004])}
        )


@pytest.mark.parametrize(
    ("example", "error", "message"),
    [
        ({"z": rows(1)}, InvalidInput, r"in the example, wrong inputs: missing \['x'\]"),
        ({"x": np.ones((1, 4))}, InvalidType, "in the example, input 'x' has the type float64"),
        ({"x": np.ones((1, 5), "f")}, InvalidInput, r"in the example, input 'x' has the shape"),
        ([rows(1)], InvalidType, "in the example, inputs is a list"),
    ],
)
async def test_a_wrong_example_is_named(dry, double, example, error, message):
    with pytest.raises(error, match=message):
        await dry.load(double, max_batch=4, example=example)


LENGTHS = {"x": ((1, 1), (2, 8), (4, 16))}


def text_model(folder, body, output):
    return model(folder, body, f"(float[n, t] x) => ({output} y)")


@pytest.mark.parametrize("max_batch", [None, 4])
@pytest.mark.parametrize(
    ("body", "output", "fill"),
    [
        ("y = ReduceMean(x, second)", "float[n, 1]", 0),
        ("y = ReduceMax(x, second)", "float[n, 1]", 0),
        ("y = ReduceSum(x, second)", "float[n, 1]", np.nan),
        ("y = Softmax <axis = 1> (x)", "float[n, t]", 0),
        ("y = CumSum <reverse = 1> (x, one)", "float[n, t]", 1),
        ("y = ArgMax <axis = 1> (x)", "int64[n, 1]", 1),
        ("mean = ReduceMean(x, second)  y = Add(mean, huge)", "float[n, 1]", 0),
    ],
)
async def test_a_fill_that_changes_the_answer_is_refused(
    harness, tmp_path, body, output, fill, max_batch
):
    lengths = LengthBuckets(1, (8, 16), {"x": fill})
    with pytest.raises(InvalidModel, match="the fill changes output 'y'"):
        await harness.load(text_model(tmp_path, body, output), LENGTHS, max_batch, lengths=lengths)


@pytest.mark.parametrize("device_outputs", [False, True])
@pytest.mark.parametrize(
    ("body", "output", "fill", "answer"),
    [
        ("y = Abs(x)", "float[n, t]", np.nan, np.abs),
        ("y = ReduceMax(x, second)", "float[n, 1]", -np.inf, lambda x: x.max(1, keepdims=True)),
        ("y = CumSum(x, one)", "float[n, t]", 0.1, lambda x: x.cumsum(1)),
        ("y = Transpose(x)", "float[t, n]", 7, np.transpose),
        (
            "a = Unsqueeze(x, second)  b = Transpose <perm = [0, 2, 1]> (a)  y = Add(a, b)",
            "float[n, t, t]",
            7,
            lambda x: x[:, None] + x[..., None],
        ),
    ],
)
async def test_padding_is_cut_from_every_axis_that_follows_it(
    harness, tmp_path, body, output, fill, answer, device_outputs
):
    lengths = LengthBuckets(1, (8, 16), {"x": fill})
    max_batch = 4 if output.startswith("float[n") else None
    path = text_model(tmp_path, body, output)
    engine = await harness.load(path, LENGTHS, max_batch, lengths=lengths, lanes=2)
    inputs = [np.arange(-2 * t, 0, dtype="f").reshape(2, t) for t in (1, 5, 8, 3, 9, 16, 5) * 3]
    results = await gather(*(engine.infer({"x": x}, device_outputs=device_outputs) for x in inputs))
    for x, outputs in zip(inputs, results, strict=True):
        y = outputs["y"].numpy() if device_outputs else outputs["y"]
        np.testing.assert_array_equal(y, answer(x), strict=True)


async def test_an_output_whose_padding_cannot_be_cut_is_refused(harness, tmp_path):
    path = text_model(tmp_path, "y = Concat <axis = 1> (x, x)", "float[n, u]")
    with pytest.raises(InvalidModel, match=r"padding cannot be cut from output 'y'.*\(2, 16\)"):
        await harness.load(path, LENGTHS, lengths=LengthBuckets(1, (8,), {"x": 0}))


async def test_an_example_does_not_excuse_a_fill_that_other_inputs_would_show(harness, tmp_path):
    path = text_model(tmp_path, "y = ReduceMax(x, second)", "float[n, 1]")
    example = {"x": np.array([[3, 0, 7, 2, 5]], "f")}
    with pytest.raises(InvalidModel, match=r"the fill changes output 'y'.*made-up negative inputs"):
        await harness.load(
            path, LENGTHS, 4, lengths=LengthBuckets(1, (8, 16), {"x": 0}), example=example
        )
