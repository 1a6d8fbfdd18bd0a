"""ONNX files as exporters and model hubs leave them."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.models import rows, save
from tests.support import gather
from trt_async import InvalidInput, InvalidModel, InvalidType
from trt_async.backends.nvidia.building import build_file
from trt_async.models.options import LoadOptions

# One weight is large, one decides a shape, and one is an attribute. Each reaches ONNX Runtime by
# another way.
WIDE = """wide (float[n, 4] x) => (float[n, 2, 256] y) {
    product = MatMul(x, w)  folded = Reshape(product, shape)
    one = Constant <value = float[1] {1}> ()  y = Add(folded, one) }"""
WEIGHTS = {"w": np.arange(2048, dtype="f").reshape(4, 512) % 7, "shape": np.array([-1, 2, 256])}
ONE_ROW = {"x": ((1, 4), (1, 4), (2, 4))}


def build(path, shapes=None, **options):
    pytest.importorskip("tensorrt_rtx")
    return bytes(build_file(path, LoadOptions(shapes, **options), lambda event: None))


def linked(folder, link_model, link_weights, placeholder="n"):
    """A model whose files are stored under other names, in another folder."""
    blobs, snapshot = folder / "blobs", folder / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    model = onnx.load(save(folder, WIDE, **WEIGHTS))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = placeholder
    model.graph.node[2].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.ones(1, "f"), "k"))
    external = {"location": "model.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, **external)
    for name, blob, link in (("model.onnx", "1f", link_model), ("model.data", "2e", link_weights)):
        link((blobs / name).rename(blobs / blob), snapshot / name)
    return snapshot / "model.onnx"


async def check_wide(engine):
    outputs = await engine.infer({"x": np.ones((1, 4), "f")})
    np.testing.assert_array_equal(outputs["y"].ravel(), WEIGHTS["w"].sum(axis=0) + 1)


async def test_a_model_loads_from_a_hubs_cache(harness, tmp_path):
    await check_wide(await harness.load(linked(tmp_path, os.symlink, os.symlink), ONE_ROW))


@pytest.mark.parametrize("link_model", [os.symlink, os.link, os.rename])
@pytest.mark.parametrize("link_weights", [os.symlink, os.link])
async def test_weights_load_from_behind_any_link(dry, tmp_path, link_model, link_weights):
    path = linked(tmp_path, link_model, link_weights)
    await check_wide(await dry.load(path, ONE_ROW))
    await check_wide(await dry.load(path, ONE_ROW, debug=True))
    assert len(build(path, ONE_ROW)) > WEIGHTS["w"].nbytes


def test_tensorrt_finds_the_weights_of_a_model_that_has_a_placeholder(tmp_path):
    path = linked(tmp_path, os.symlink, os.symlink, "?")
    assert len(build(path, ONE_ROW)) > WEIGHTS["w"].nbytes


def transposing(folder, placeholder):
    path = save(folder, "turn (float[h, w] x) => (float[w, h] y) { y = Transpose(x) }")
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            setattr(dim, "dim_value" if placeholder == -1 else "dim_param", placeholder)
    onnx.save(model, path)
    return path


OBLONG = {"x": ((1, 1), (3, 5), (8, 8))}


async def test_axes_that_share_a_placeholder_need_not_be_equal(harness, tmp_path):
    engine = await harness.load(transposing(tmp_path, "?"), OBLONG)
    for x in (rows(2), rows(7)):
        np.testing.assert_array_equal((await engine.infer({"x": x}))["y"], x.T, strict=True)


@pytest.mark.parametrize("placeholder", ["?", "-1", "*", "None", "", -1])
async def test_each_placeholder_is_no_name(dry, tmp_path, placeholder):
    path = transposing(tmp_path, placeholder)
    before = path.read_bytes()
    engine = await dry.load(path, OBLONG)
    assert engine.inputs["x"].shape == engine.outputs["y"].shape == (-1, -1)
    np.testing.assert_array_equal((await engine.infer({"x": rows(2)}))["y"], rows(2).T)
    assert build(path, OBLONG)[1:4] == b"trt"
    assert path.read_bytes() == before


def test_two_inputs_may_give_one_name_two_sizes(tmp_path):
    text = "g (float[w] x, float[w] z) => (float[?] y) { y = Concat<axis=0>(x, z) }"
    shapes = {"x": ((1,), (1,), (1,)), "z": ((2,), (2,), (2,))}
    assert build(save(tmp_path, text), shapes)[1:4] == b"trt"


async def test_axes_that_share_a_real_name_must_be_equal(dry, tmp_path):
    path = transposing(tmp_path, "side")
    with pytest.raises(InvalidInput, match="the axes named 'side' must be equal"):
        await (await dry.load(path, OBLONG)).infer({"x": rows(2)})
    with pytest.raises(InvalidModel, match="side must be equal"):
        build(path, OBLONG)


async def test_stale_output_shapes_and_float64_are_taken_as_tensorrt_takes_them(harness, tmp_path):
    text = """stale (double[n, 4] x) => (double[1, 4] y, float[1, 2, 2] z) {
        y = Add(x, half)  narrow = Cast <to = 1> (y)  z = Reshape(narrow, shape) }"""
    path = save(tmp_path, text, half=np.array(0.5), shape=np.array([-1, 2, 2]))
    engine = await harness.load(path, max_batch=4, lanes=1)
    specs = [*engine.inputs.values(), *engine.outputs.values()]
    assert [spec.shape for spec in specs] == [(-1, 4), (-1, 4), (-1, 2, 2)]
    assert {spec.dtype for spec in specs} == {np.dtype("f")}

    x = rows(3)
    outputs = await engine.infer({"x": x})
    expected = onnxruntime.InferenceSession(path).run(None, {"x": x.astype("d")})
    for name, answer in zip("yz", expected, strict=True):
        np.testing.assert_allclose(outputs[name], answer.astype("f"), rtol=1e-6, strict=True)
    with pytest.raises(InvalidType, match="has the type float64, expected float32"):
        await engine.infer({"x": x.astype("d")})


async def test_an_axis_of_one_that_is_true_is_kept(dry, tmp_path):
    text = "total (float[n, 4] x) => (float[1, 4] y) { y = ReduceSum(x, first) }"
    engine = await dry.load(save(tmp_path, text, first=np.array([0])), axes={"n": (1, 2, 3)})
    assert engine.outputs["y"].shape == (1, 4)


MASKED = """masked (float[n, t] x, int64[n] lengths) => (float[n, t] y) {
    longest = ReduceMax <keepdims = 0> (lengths)  %s }"""
NUMBERS = {"zero": np.array(0), "one": np.array(1), "last": np.array([1])}


@pytest.mark.parametrize("lengths", [[4, 1], [1, 4], [2, 1, 1, 3, 1, 4]])
async def test_a_model_that_needs_its_longest_row_to_be_full_is_batched(dry, tmp_path, lengths):
    body = """places = Range(zero, longest, one)  each = Unsqueeze(lengths, last)
        real = Less(places, each)  nothing = CastLike(zero, x)  y = Where(real, x, nothing)"""
    example = {"x": rows(len(lengths)), "lengths": np.array(lengths)}
    path = save(tmp_path, MASKED % body, **NUMBERS)
    engine = await dry.load(path, max_batch=8, axes={"t": (2, 4, 8)}, example=example)
    expected = example["x"] * (np.arange(4) < example["lengths"][:, None])
    for outputs in await gather(*(engine.infer(example) for _ in range(6))):
        np.testing.assert_array_equal(outputs["y"], expected)
    with pytest.raises(InvalidInput, match="cannot be split"):
        await engine.infer({name: np.concatenate([x] * 9) for name, x in example.items()})


async def test_a_model_that_takes_any_longest_row_and_depends_on_it_is_refused(dry, tmp_path):
    path = save(tmp_path, MASKED % "scale = CastLike(longest, x)  y = Mul(x, scale)")
    example = {"x": rows(2), "lengths": np.array([4, 1])}
    with pytest.raises(InvalidModel, match="depends on the other rows"):
        await dry.load(path, max_batch=8, axes={"t": (2, 4, 8)}, example=example)


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        ("(float[3, 3] x) => (float y) { [volume] y = Det(x) }", "Det in node 'volume'"),
        ("(float[3, 3] x) => (float y) { z = Neg(x)  y = Det(z) }", "Det in node #1"),
        (
            "(float[3, 3] x) => (float y, float z) { [a] y = Det(x)  [b] z = Det(x) }",
            "Det in node 'a' and 1 more",
        ),
        (
            """(float[3, 3] x, bool c) => (float y) { y = If(c) <
                then_branch = yes () => (float a) { [inner] a = Det(x) },
                else_branch = no () => (float b) { b = ReduceSum <keepdims = 0> (x) }> }""",
            "Det in node 'inner'",
        ),
        (  # This one is parsed, and only the builder refuses it.
            """(float[1, 4, 4] boxes, float[1, 1, 4] scores) => (int64[n, 3] y) {
                [keep] y = NonMaxSuppression(boxes, scores) }""",
            "NonMaxSuppression in node 'keep'",
        ),
    ],
)
async def test_an_operator_that_only_the_dry_run_has_is_named_by_a_build(
    dry, tmp_path, text, culprit
):
    path = save(tmp_path, "g " + text)
    assert (await dry.load(path)).ready
    with pytest.raises(
        InvalidModel, match=rf"tensorrt_rtx [\d.]+ cannot take operator {culprit}\."
    ):
        build(path)
