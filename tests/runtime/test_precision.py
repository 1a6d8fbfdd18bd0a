"""``load(precision=)``, and the comparison with the original that it makes."""

import os
import tempfile

import anyio
import msgspec
import numpy as np
import onnx
import pytest

import trt_async
from tests.models import save
from tests.support import gather, logged, until
from trt_async.checks.trials import Checked
from trt_async.events import Allocated, Converted, EngineClosed, Released
from trt_async.models.sample import perceptron, save_perceptron
from trt_async.runtime import replica

X = np.random.default_rng(0).random((8, 64), np.float32)
W = np.random.default_rng(1).random((64, 64), np.float32)

#: For inputs from 0 to 1, the second product is in the millions, and the rest are small.
OVERFLOWING = """
    overflowing (float[8, 64] x) => (float[8, 64] y) {
        first = MatMul(x, small)
        clean = Relu(first)
        huge = MatMul(clean, large)
        y = MatMul(huge, last)
    }"""


@pytest.fixture
def overflowing(tmp_path):
    path = save(tmp_path, OVERFLOWING, small=W, large=W * 10_000, last=W / 1000)
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    onnx.save(model, path)
    return path


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("precision", "rounding"), [("fp16", 2**-11), ("bf16", 2**-8)])
async def test_a_converted_model_batches_and_its_error_is_logged(
    harness, tmp_path, log, precision, rounding
):
    save_perceptron(path := tmp_path / "model.onnx")
    x = np.random.default_rng(0).random((4, 256), np.float32)
    engine = await harness.load(path, max_batch=4, precision=precision, example={"x": x})
    assert (engine.inputs["x"].dtype, engine.outputs["y"].dtype) == (np.float32, np.float32)
    y = np.concatenate([r["y"] for r in await gather(*(engine.infer({"x": r[None]}) for r in x))])
    (event,) = logged(harness, log, Converted)
    assert (event.precision, event.output, event.level) == (precision, "y", "info")
    assert rounding / 8 < error(y, perceptron(x)) < rounding * 8
    # On a GPU the original uses TF32, which rounds much as fp16 does.
    least = rounding / 8 if harness.backend == "dry-run" else 0
    assert least < event.relative_error < rounding * 8
    assert 0 < event.largest_error < rounding * 16


async def test_an_overflow_is_refused_and_its_layer_named(harness, overflowing):
    with pytest.raises(trt_async.InvalidModel, match="output 'y' has NaN or Inf") as refusal:
        await harness.load(overflowing, precision="fp16", example={"x": X})
    assert "make_huge" in str(refusal.value)
    assert "bf16" in str(refusal.value)
    assert harness.statistics().live_bytes == 0


async def test_bf16_or_smaller_inputs_avoid_an_overflow(dry, overflowing):
    with pytest.raises(trt_async.InvalidModel, match=r"made-up inputs.*make_huge.*example="):
        await dry.load(overflowing, precision="fp16")
    for precision, x in (("bf16", X), ("fp16", X / 1000)):
        engine = await dry.load(overflowing, precision=precision, example={"x": x})
        y = (await engine.infer({"x": x}))["y"]
        assert error(y, x @ W @ (W * 10_000) @ (W / 1000)) < 0.01


async def test_an_input_that_does_not_fit_is_named(dry, overflowing):
    with pytest.raises(trt_async.InvalidModel, match="Cast of x to x_fp16"):
        await dry.load(overflowing, precision="fp16", example={"x": X * 1e6})


async def test_each_output_has_an_event_and_a_large_error_is_a_warning(dry, tmp_path, log):
    text = """net (float[8, 64] x, bool[8, 64] real)
        => (float[8, 64] sound, float[8, 64] cancelled, float[8, 64] masked) {
        sound = MatMul(x, w)
        raised = Add(x, offset)
        cancelled = Sub(raised, offset)
        masked = Where(real, sound, never)
    }"""
    constants = {"offset": np.array(200, "f"), "never": np.array(-np.inf, "f")}
    await dry.load(save(tmp_path, text, w=W, **constants), precision="bf16", max_error=0.6)
    levels = {event.output: event.level for event in logged(dry, log, Converted)}
    assert levels == {"sound": "info", "cancelled": "warning", "masked": "info"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("n = Neg(x)  y = Sqrt(n)", "output 'y' has no finite value"),
        ("s = Mul(x, big)  i = Cast <to = 7> (s)  y = GatherElements(x, i)", "the original fails"),
    ],
)
async def test_a_check_that_cannot_be_run_is_no_pass(dry, tmp_path, body, reason):
    text = f"net (float[8, 64] x) => (float[8, 64] y) <float big = {{999}}> {{ {body} }}"
    with pytest.raises(trt_async.InvalidModel, match=f"cannot be shown to be safe.*{reason}"):
        await dry.load(save(tmp_path, text), precision="fp16")


async def test_shape_tensors_and_shapes_that_depend_on_the_data_are_checked(dry, tmp_path, log):
    text = """net (int64[2] size, float[4] x) => (float[a, b] y, int64[1, found] places) {
        twice = Add(x, x)
        y = Reshape(twice, size)
        above = Greater(x, one)
        places = NonZero(above)
    }"""
    path, shapes = save(tmp_path, text, one=np.array(1, "f")), {"size": ((1, 1), (2, 2), (4, 4))}
    await dry.load(path, shapes, precision="bf16")
    example = {"size": np.array([1, 4]), "x": np.array([0, 2, 1.001, 0], "f")}
    await dry.load(path, shapes, precision="bf16", example=example)
    events = logged(dry, log, Converted)
    assert [event.level for event in events] == ["info", "info", "info", "warning"]
    assert (events[-1].output, events[-1].largest_error) == ("places", 2)


async def test_the_original_is_gone_before_the_converted_model_runs(dry, overflowing, log):
    await dry.load(overflowing, precision="bf16", graphs=0)
    live, most = {}, 0
    for event in logged(dry, log, Allocated | Released):
        if isinstance(event, Allocated):
            live[event.allocation] = event
        else:
            del live[event.allocation]
        most = max(most, sum(event.origin == "scratch" for event in live.values()))
    assert (most, sum(event.callback for event in live.values())) == (1, 1)


async def test_no_room_for_the_original_fails_the_load(tmp_path, log):
    text = "net (float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }"
    path = save(tmp_path, text, w=np.ones((1024, 1024), "f"))
    async with trt_async.open_harness(log, backend="dry-run", memory_limit=4 << 20) as harness:
        with pytest.raises(trt_async.OutOfMemory, match="the fp32 model has to fit"):
            await harness.load(path, precision="fp16")
        assert harness.statistics().live_bytes == 0


@pytest.mark.both_loops
async def test_a_cancelled_load_leaves_no_file(dry, overflowing, tmp_path, log, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: dry.load(overflowing, precision="fp16"))
        await until(lambda: os.listdir(scratch))
        tasks.cancel_scope.cancel()
    await until(lambda: logged(dry, log, EngineClosed))
    assert (os.listdir(scratch), logged(dry, log, Allocated)) == ([], [])


async def test_a_stored_result_does_all_that_the_checks_would(dry, tmp_path, log, monkeypatch):
    text = "net (float[n, length] x) => (float[n, length] y) { y = Softmax(x) }"
    options = {"precision": "fp16", "lengths": trt_async.LengthBuckets(1, [8], {"x": -np.inf})}
    path, shapes = save(tmp_path, text), {"x": ((1, 1), (1, 4), (1, 8))}
    run_checks, stored = replica.run_checks, []

    def cached(*arguments):
        stored[:] = stored or [msgspec.json.encode(run_checks(*arguments))]
        return msgspec.json.decode(stored[0], type=Checked)

    monkeypatch.setattr(replica, "run_checks", cached)
    for _ in range(2):
        engine = await dry.load(path, shapes, **options)
        assert (await engine.infer({"x": np.ones((1, 2), "f")}))["y"].tolist() == [[0.5, 0.5]]
    first, second = logged(dry, log, Converted)
    assert (first.engine, second.engine) == (1, 2)
    assert first.relative_error == second.relative_error > 0


async def test_the_unquantised_layers_of_a_quantised_model_are_converted(harness, tmp_path):
    text = """gated (float[8, 64] x) => (float[8, 64] y) {
        xq = QuantizeLinear(x, scale, zero)  xd = DequantizeLinear(xq, scale, zero)
        wq = QuantizeLinear(w, scale, zero)  wd = DequantizeLinear(wq, scale, zero)
        product = MatMul(xd, wd)  gate = Sigmoid(product)  y = Mul(product, gate) }"""
    x, w = np.round(X * 16) / 16, np.round(W * 16 - 8) / 16  # Quantising changes neither.
    path = save(tmp_path, text, w=w, scale=np.array(1 / 16, "f"), zero=np.array(0, "b"))
    engine = await harness.load(path, precision="fp16", example={"x": x})
    y = (await engine.infer({"x": x}))["y"]
    assert 1e-5 < error(y, x @ w / (1 + np.exp(-x @ w))) < 3e-3


async def test_a_file_that_is_fp16_already_loads_as_it_is(harness, tmp_path):
    path = save(tmp_path, "half (float16[n, 2] x) => (float16[n, 2] y) { y = Add(x, x) }")
    engine = await harness.load(path, max_batch=4, precision="fp16")
    assert (await engine.infer({"x": np.float16([[1, 2]])}))["y"].tolist() == [[2, 4]]


CANCELLED = (
    "net (float[8, 64] x) => (float[8, 64] y) { a = Add(x, big)  b = Relu(a)  y = Sub(b, big) }"
)


@pytest.mark.parametrize(("precision", "big"), [("fp16", 256), ("bf16", 256)])
async def test_an_error_past_the_limit_is_refused(dry, tmp_path, precision, big):
    path = save(tmp_path, CANCELLED, big=np.full((8, 64), big, "f"))
    assert (await dry.load(path, precision=precision, max_error=2)).ready
    # The pass is in the cache, but only for its own limit.
    with pytest.raises(trt_async.InvalidModel, match=r"'y' has a relative error of .*max_error"):
        await dry.load(path, precision=precision)


async def test_a_limit_can_be_stricter_than_the_default(harness, tmp_path):
    save_perceptron(path := tmp_path / "model.onnx")
    with pytest.raises(trt_async.InvalidModel, match=r"max_error is 0\.0001"):
        await harness.load(path, max_batch=4, precision="bf16", max_error=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16", "max_error": 0}, "above 0"),
        ({"precision": "fp16", "max_error": np.nan}, "above 0"),
        ({"precision": "fp16", "max_error": "0.1"}, "is a number"),
        ({"max_error": 0.1}, "needs precision"),
    ],
)
async def test_a_wrong_limit_is_named(dry, double, options, message):
    with pytest.raises((trt_async.InvalidInput, trt_async.InvalidType), match=message):
        await dry.load(double, **options)


RANKED = """net (float[1, 2000] x) => (float[1, 300, 4] boxes, int64[1, 300] best) {
    a = Add(x, big)  b = Relu(a)  scores = Sub(b, big)  top, best = TopK(scores, most)
    boxes = Gather(anchors, best) }"""


async def test_a_list_that_rounding_reorders_is_not_taken_for_a_ruined_one(dry, tmp_path, log):
    weights = {"most": np.array([300]), "anchors": np.random.default_rng(0).random((2000, 4), "f")}
    example = {"x": np.random.default_rng(1).random((1, 2000), "f") / 4}
    example["x"][0, -20:] = np.linspace(0.4, 1, 20)  # These stand clear of each other.
    sound = save(tmp_path, RANKED, big=np.full(2000, 0.25, "f"), **weights)
    await dry.load(sound, precision="fp16", example=example)
    assert logged(dry, log, Converted)[0].relative_error > 0.2
    ruined = save(tmp_path, RANKED, big=np.full(2000, 8192, "f"), **weights)
    with pytest.raises(trt_async.InvalidModel, match="'boxes' has a relative error"):
        await dry.load(ruined, precision="fp16", example=example)


RUINED = "a = Add(x, big)  b = Relu(a)  h = Sub(b, big)"


@pytest.mark.parametrize(
    ("output", "head"),
    [
        ("float[8, 64]", "y = Where(kept, h, never)"),
        # Each label is as common as it was, but half of them are in the wrong places.
        ("bool[8, 64]", "m = Mul(h, many)  s = Sin(m)  y = Greater(s, nothing)"),
    ],
)
async def test_no_form_of_output_hides_a_ruined_conversion(dry, tmp_path, output, head):
    numbers = {"never": -1e9, "many": 12, "nothing": 0}
    weights = {name: np.array(x, "f") for name, x in numbers.items()} | {"kept": np.arange(64) < 9}
    weights = {name: x for name, x in weights.items() if name in head}
    text = f"net (float[8, 64] x) => ({output} y) {{ {RUINED}  {head} }}"
    path = save(tmp_path, text, big=np.full((8, 64), 512, "f"), **weights)
    with pytest.raises(trt_async.InvalidModel, match="'y' has a relative error"):
        await dry.load(path, precision="fp16")


async def test_a_choice_among_sizes_excuses_no_error(dry, tmp_path):
    text = """net (float[8, 64] x) => (float[8, 64] y) {
        size = Size(x)  some = Greater(size, zero)  h = Sub(x, offset)  y = Where(some, h, x) }"""
    path = save(tmp_path, text, zero=np.array(0), offset=np.full((8, 64), 1024, "f"))
    with pytest.raises(trt_async.InvalidModel, match="'y' has a relative error"):
        await dry.load(path, precision="fp16", example={"x": X + 1024})


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[8, 64] x) => (float[8, 64] y)", "r = RandomNormalLike(x)  y = Add(x, r)"),
        # Many of these pixels are out by one.
        (
            "(int64[8, 64] x) => (uint8[8, 64, 64] y)",
            "e = Gather(w, x)  p = Mul(e, white)  r = Round(p)  y = Cast <to = 2> (r)",
        ),
    ],
)
async def test_chance_and_rounded_amounts_are_no_ruin(dry, tmp_path, signature, body):
    weights = {"w": W, "white": np.array(255, "f")} if "white" in body else {}
    path = save(tmp_path, f"net {signature} {{ {body} }}", **weights)
    assert (await dry.load(path, precision="bf16", max_error=0.05)).ready
