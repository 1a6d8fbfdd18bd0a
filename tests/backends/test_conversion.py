"""The converted file itself: what is in it, what ONNX Runtime makes of it, and that it builds."""

import importlib.metadata
import os
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import trt_async
from tests.models import ROWS, save
from tests.support import python
from trt_async.backends.nvidia.building import build_file
from trt_async.models.conversion import converted, converter_version
from trt_async.models.converter.graphs import element_types, nodes
from trt_async.models.converter.rewriter import convert
from trt_async.models.files import identify
from trt_async.models.options import LoadOptions

LOWEST = np.finfo(np.float32).min
FP16 = LoadOptions(precision="fp16")
EACH_PRECISION = pytest.mark.parametrize("target", ["fp16", "bf16"])
TOLERANCE = {"fp16": 3e-3, "bf16": 3e-2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 4


def rewritten(path, target, for_cpu=False):
    """What the child process does, without the time that it takes to start."""
    (folder := path.parent / target).mkdir()
    convert(path, folder, target, for_cpu=for_cpu)
    return folder / "model.onnx"


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def error(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return np.linalg.norm(ours.astype("d") - theirs) / np.linalg.norm(theirs.astype("d"))


def weight_types(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer}


def in_16_bits(path, target):
    """The operators that compute in this type."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    kind = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}[target]
    narrow = {name for name, found in element_types(graph).items() if found == kind}
    return [n.op_type for n in nodes(graph) if n.op_type != "Cast" and narrow & {*n.output}]


PRODUCT = "product (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"
X, W = normal(2, 64, seed=1), normal(64, 64)
IMAGE = normal(1, 3, 9, 9, seed=1)

#: Each has a model, its weights, and inputs to try it on.
MODELS = {
    "resize": (
        """net (float[1, 3, 9, 9] x) => (float[1, 4, 3, 3] y, float[1, 4, h, v] z) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            r = Relu(c)
            third = Constant <value = float[4] {1, 1, 0.33334, 0.33334}> ()
            y = Resize <mode = "linear"> (r, "", third)
            ones = Constant <value_floats = [1.0, 1.0]> ()
            twos = Constant <value_floats = [2.0, 2.0]> ()
            scales = Concat <axis = 0> (ones, twos)
            z = Resize(y, roi, scales)
        }""",
        {"w": normal(4, 3, 3, 3), "b": normal(4), "roi": np.empty(0, np.float32)},
        [{"x": IMAGE}],
    ),
    "layers with no bf16 form": (
        """net (float[1, 3, 9, 9] x) => (float[1, 3, 9, 9] y) {
            c = Conv(x, w)
            h = HardSwish(c)
            m = Mish(h)
            t = ConvTranspose(m, w)
            y = LpNormalization(t)
        }""",
        {"w": normal(4, 3, 3, 3)},
        [{"x": IMAGE}],
    ),
    "if": (
        """net (float[2, 64] x, bool c) => (float[2, 64] y, float[1] k) {
            h = MatMul(x, w)
            y, k = If(c) <
                then_branch = yes () => (float[2, 64] out, float[1] one) {
                    one = Constant <value = float[1] {1}> ()
                    t = Max(h, x)
                    out = MatMul(t, w)
                },
                else_branch = no () => (float[2, 64] out, float[1] one) <float[1] one = {3}> {
                    t = Add(h, one)
                    out = Min(t, one)
                }>
        }""",
        {"w": W},
        [{"x": X, "c": np.array(choice)} for choice in (True, False)],
    ),
    "loop": (
        """net (float[2, 64] x) => (float[2, 64] y) <int64 n = {3}, bool go = {1}> {
            y = Loop(n, go, x) <body = step (int64 i, bool c, float[2, 64] h)
                                          => (bool d, float[2, 64] out) {
                d = Identity(c)
                p = MatMul(h, w)
                t = Tanh(p)
                out = Max(t, h)
            }>
        }""",
        {"w": W},
        [{"x": X}],
    ),
    "constants and casts": (
        """net (float[2, 64] x, int64[2, 64] i, float16[2, 64] half)
            => (float[2, 64] y, float16[2, 64] z, float[2, 64] zeros) {
            h = MatMul(x, w)
            two = Constant <value_float = 2.0> ()
            size = Shape(x)
            blank = ConstantOfShape(size)
            full = ConstantOfShape <value = float[1] {0.5}> (size)
            f = Cast <to = 1> (i)
            g = Cast <to = 1> (half)
            same = Cast <to = 1> (h)
            like = CastLike(i, h)
            twice = Mul(same, two)
            y = Sum(twice, full, f, g, like)
            z = Cast <to = 10> (y)
            zeros = Add(blank, y)
        }""",
        {"w": W},
        [{"x": X, "i": np.ones((2, 64), np.int64), "half": X.astype(np.float16)}],
    ),
    "mask": (
        """net (float[2, 64] x, float[2, 64] mask) => (float[2, 64] y) <float one = {1}> {
            scores = MatMul(x, w)
            hidden = Sub(one, mask)
            bias = Mul(hidden, lowest)
            twice = Min(bias, bias)
            masked = Add(scores, twice)
            y = Softmax(masked)
        }""",
        {"w": W, "lowest": np.array(LOWEST)},
        [{"x": X, "mask": np.tri(2, 64, 5, np.float32)}],
    ),
    "large and small weights": (
        """net (float[2, 64] x) => (float[2, 64] y, float[2, 64] z) {
            h = MatMul(x, w)
            t = Transpose(small)
            tiny = MatMul(h, t)
            y = MatMul(tiny, large)
            z = Mul(h, scale)
        }""",
        {"w": W, "small": W * 1e-9, "large": W * 1e9, "scale": np.array(-1e12, np.float32)},
        [{"x": X}],
    ),
    "normalisation": (
        """net (float[2, 64] x) => (float[2, 64] y) <float two = {2}, float eps = {1e-12}> {
            h = MatMul(x, w)
            squares = Pow(h, two)
            variance = ReduceMean(squares)
            padded = Add(variance, eps)
            root = Sqrt(padded)
            y = Div(h, root)
        }""",
        {"w": W},
        [{"x": X * 2000}],
    ),
    "positions": (
        """net (float[2, 64] x, int64[2, 1] position) => (float[2, 64] y) {
            h = MatMul(x, w)
            place = Cast <to = 1> (position)
            angle = MatMul(place, frequencies)
            wave = Sin(angle)
            y = Mul(h, wave)
        }""",
        {"w": W, "frequencies": normal(1, 64)},
        [{"x": X, "position": np.array([[4097], [70001]])}],
    ),
    "pixels": (
        """net (uint8[2, 64] x) => (float[2, 64] y, float[2, 64] z) {
            f = Cast <to = 1> (x)
            unit = Div(f, most)
            shifted = Sub(unit, mean)
            y = Sigmoid(shifted)
            wide = Cast <to = 6> (x)
            centred = Sub(wide, middle)
            g = Cast <to = 1> (centred)
            z = Div(g, most)
        }""",
        {"most": np.array(255, "f"), "mean": normal(64), "middle": np.array(128, np.int32)},
        [{"x": np.arange(128, 256, dtype=np.uint8).reshape(2, 64)}],
    ),
    "ids and weights that are stored narrow": (
        """net (int64[2] ids) => (float[2, 64] y, float[2, 64] z) {
            whole = DequantizeLinear(table, scale)
            embedded = Gather(whole, ids)
            y = MatMul(embedded, w)
            weights = Cast <to = 1> (halves)
            rows = Gather(weights, ids)
            z = MatMul(rows, weights)
        }""",
        {
            "table": (W * 100).astype("b"),
            "scale": np.array(0.013, "f"),
            "w": W,
            "halves": W.astype("e"),
        },
        [{"ids": np.array([3, 60])}],
    ),
    "quantised": (
        """net (float[2, 64] x) => (float[2, 64] y) {
            xq = QuantizeLinear(x, scale, zero)
            xd = DequantizeLinear(xq, scale, zero)
            wd = DequantizeLinear(w, scale, zero)
            turned = Transpose(wd)
            product = MatMul(xd, turned)
            positive = Relu(product)
            pq = QuantizeLinear(positive, scale, zero)
            pd = DequantizeLinear(pq, scale, zero)
            gate = Sigmoid(pd)
            gated = Mul(pd, gate)
            mixed = MatMul(gated, wd)
            y = Mul(mixed, gain)
        }""",
        {
            "w": (W * 64).astype("b"),
            "scale": np.array(1 / 64, "f"),
            "zero": np.array(0, "b"),
            "gain": normal(64),
        },
        [{"x": X}],
    ),
    "positions from a narrow mask": (
        """net (float[2, 64] x, uint8[2, 64] mask) => (float[2, 64] y) <int64 axis = {1}> {
            h = MatMul(x, w)
            ones = Cast <to = 1> (mask)
            place = CumSum(ones, axis)
            step = Cast <to = 1> (stride)
            rate = Mul(step, frequency)
            angle = Mul(place, rate)
            wave = Sin(angle)
            y = Mul(h, wave)
        }""",
        {"w": W, "stride": np.array(101, np.uint8), "frequency": np.array(1.1, "f")},
        [{"x": X, "mask": np.ones((2, 64), np.uint8)}],
    ),
    "an input that is an output": (
        "net (float[2, 64] x) => (float[2, 64] x, float[2, 64] y) { y = MatMul(x, w) }",
        {"w": W},
        [{"x": X}],
    ),
}


@pytest.mark.parametrize(("target", "for_cpu"), [("fp16", False), ("fp16", True), ("bf16", True)])
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_valid_and_gives_nearly_the_same_answers(
    tmp_path, name, target, for_cpu
):
    text, weights, feeds = MODELS[name]
    original = save(tmp_path, text, **weights)
    copy = rewritten(original, target, for_cpu)
    onnx.checker.check_model(copy, full_check=True)
    for inputs in feeds:
        errors = list(map(error, run(copy, **inputs), run(original, **inputs)))
        assert 1e-5 < np.max(errors) < TOLERANCE[target]


@pytest.mark.parametrize("target", ["fp16", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_tensorrt_builds_a_converted_model(tmp_path, name, target):
    pytest.importorskip("tensorrt_rtx")
    text, weights, _ = MODELS[name]
    copy = rewritten(save(tmp_path, text, **weights), target)
    assert in_16_bits(copy, target)
    assert bytes(build_file(copy, LoadOptions(), lambda event: None))[1:4] == b"trt"


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("quantised", ["Sigmoid", "Mul", "MatMul", "Mul"]),
        ("pixels", ["Div", "Sub", "Sigmoid", "Div"]),
        ("ids and weights that are stored narrow", ["MatMul", "Gather", "MatMul"]),
        ("positions", ["MatMul", "Mul"]),
        ("positions from a narrow mask", ["MatMul", "Mul"]),
    ],
)
@EACH_PRECISION
def test_data_of_any_origin_is_converted_but_not_counts_or_quantised_layers(
    tmp_path, name, operators, target
):
    text, weights, _ = MODELS[name]
    assert in_16_bits(rewritten(save(tmp_path, text, **weights), target), target) == operators


def test_bf16_weights_are_rounded_straight_from_fp32(tmp_path):
    w = W * np.logspace(-20, 20, 64, dtype=np.float32)
    (stored,) = onnx.load(rewritten(save(tmp_path, PRODUCT, w=w), "bf16")).graph.initializer
    assert numpy_helper.to_array(stored).tobytes() == w.astype(ml_dtypes.bfloat16).tobytes()


@EACH_PRECISION
def test_a_mask_leaves_attention_in_16_bits_and_a_row_with_no_token_finite(tmp_path, target):
    text, weights, _ = MODELS["mask"]
    copy = rewritten(save(tmp_path, text, **weights | {"w": np.abs(W)}), target, for_cpu=True)
    (y,) = run(copy, x=np.full_like(X, -20), mask=np.zeros_like(X))
    np.testing.assert_allclose(y.sum(axis=1), 1, rtol=0.02)
    (softmax,) = (node for node in onnx.load(copy).graph.node if node.op_type == "Softmax")
    assert softmax.output[0].endswith("_unrounded")


@EACH_PRECISION
def test_a_huge_constant_that_reaches_an_output_keeps_its_value(tmp_path, target):
    text = """net (float[2, 64] x, bool[2, 64] real) => (float[2, 64] y) {
        h = MatMul(x, w)  y = Where(real, h, lowest) }"""
    copy = rewritten(save(tmp_path, text, w=W, lowest=np.array(LOWEST)), target, for_cpu=True)
    assert (run(copy, x=X, real=np.zeros(X.shape, bool))[0] == LOWEST).all()


def test_local_functions_and_operators_with_no_fp16_form_are_handled(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17, "local": 1, "com.microsoft": 1]>
        net (float[2, 64] x) => (float[2, 64] y) {
            h = local.Dense(x, w)
            c = Celu(h)
            g = com.microsoft.Gelu(c)
            y = Add(g, h)
        }
        <domain: "local", opset_import: ["": 17]>
        Dense (a, b) => (c) { p = MatMul(a, b)  c = Relu(p) }
    """)
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    onnx.save(model, original := tmp_path / "model.onnx")
    assert 1e-5 < error(run(rewritten(original, "fp16"), x=X)[0], run(original, x=X)[0]) < 3e-3


def test_a_file_that_was_converted_in_part_is_converted_the_rest_of_the_way(tmp_path):
    text = """net (float[2, 64] x) => (float[2, 64] y) {
        graph_input_cast_0 = Cast <to = 10> (x)
        h = MatMul(graph_input_cast_0, half)
        h_cast_to_fp32 = Cast <to = 1> (h)
        y = MatMul(h_cast_to_fp32, w)
    }"""
    original = save(tmp_path, text, w=W, half=W.astype(np.float16))
    copy = rewritten(original, "fp16")
    assert weight_types(copy) == {TensorProto.FLOAT16}
    assert error(run(copy, x=X)[0], run(original, x=X)[0]) < 3e-3
    assert weight_types(rewritten(original, "bf16")) == {TensorProto.FLOAT16, TensorProto.BFLOAT16}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which temporary ones are made."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def external(tmp_path):
    """Every tensor is in weights.bin, even the small and the integer ones."""
    text = """net (float[2, 64] x) => (float[64, 2] y) {
        h = MatMul(x, w)  g = Gather <axis = 1> (h, order)  y = Reshape(g, shape) }"""
    path = save(tmp_path, text, w=W, order=np.arange(64)[::-1], shape=np.array([64, 2]))
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(path), path, **options)
    return path


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_external_weights_are_found_behind_links(tmp_path, external, scratch, link):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        blob = (tmp_path / name).rename(tmp_path / f"blob-of-{name}")
        link(blob, snapshot / name)
    with converted(identify(snapshot / "model.onnx"), FP16) as copy:
        (y,) = run(copy.path, x=X)
        assert [path.stat().st_size for path in copy.weights] == [W.nbytes // 2]
    assert 1e-5 < error(y, (X @ W)[:, ::-1].reshape(64, 2)) < 3e-3
    assert (len(os.listdir(snapshot)), os.listdir(scratch)) == (2, [])


def test_weights_of_over_2_gib_are_converted_in_little_memory(tmp_path):
    rows, text = 2**19 + 1, "net (int64[1] i) => (float[1, 1024] y) { y = Gather(table, i) }"
    model = onnx.load(path := save(tmp_path, text))
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    onnx.save(model, path)
    with (tmp_path / "table.bin").open("wb") as file:  # It is sparse, but for its last row.
        file.seek(2**31)
        file.write((last := normal(1024)).tobytes())
    result = python(
        "-c",
        f"""if True:
        import resource
        from trt_async.backends import base
        from trt_async.models import files
        from trt_async.models import conversion
        options = base.LoadOptions(precision="fp16")
        with conversion.converted(files.identify({str(path)!r}), options) as copy:
            with copy.weights[0].open("rb") as file:
                file.seek(2**30)
                print(file.read().hex(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        """,
    )
    tail, kibibytes = result.stdout.split()
    assert bytes.fromhex(tail) == last.astype(np.float16).tobytes()
    assert int(kibibytes) < 1 << 19


def test_missing_truncated_and_stray_weights_are_named(external, scratch):
    def refused(match):
        with (
            pytest.raises(trt_async.InvalidModel, match=match),
            converted(identify(external), FP16),
        ):
            pass

    os.truncate(weights := external.with_name("weights.bin"), 100)
    refused(r"weights\.bin, which holds weights of model\.onnx, is truncated")
    weights.unlink()
    refused(r"weights\.bin.*No such file")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights.bin"
    external.write_bytes(model.SerializeToString())
    refused("outside its folder")
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(
    ("text", "target", "match"),
    [
        ("n (float16[4] x) => (float16[4] y) { y = Add(x, x) }", "bf16", "nothing in fp32"),
        ("n (int32[4] x) => (int32[4] y) { y = Add(x, x) }", "fp16", "nothing in fp32"),
        ("n (float[4] x) => (float[4] y) { y = Max(x, x) }", "fp16", "has to stay in fp32"),
    ],
)
def test_a_file_with_nothing_to_convert_is_refused(tmp_path, text, target, match):
    with pytest.raises(trt_async.InvalidModel, match=match):
        rewritten(save(tmp_path, text), target)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("n (float16[4] x) => (float16[4] y) { y = Add(x, x) }", "fp16"),
        ("n (bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }", "bf16"),
        (
            "n (float[4] x) => (float[4] y) "
            "{ h = Cast <to = 10> (x)  g = Add(h, h)  y = Cast <to = 1> (g) }",
            "fp16",
        ),
        (
            "n (float16[4] x) => (float16[4] y) "
            "{ wide = Cast <to = 1> (x)  s = Softmax(wide)  y = Cast <to = 10> (s) }",
            "fp16",
        ),
    ],
    ids=["fp16", "bf16", "with fp32 inputs and outputs", "with a layer that was cast up"],
)
def test_a_file_that_is_in_the_precision_already_is_used_as_it_is(tmp_path, scratch, text, target):
    with converted(file := identify(save(tmp_path, text)), LoadOptions(precision=target)) as same:
        assert same is file
    assert os.listdir(scratch) == []


def test_a_plan_and_a_damaged_file_are_refused_and_no_precision_changes_nothing(tmp_path, double):
    (plan := tmp_path / "model.plan").write_bytes(b"ftrt" + bytes(100))
    with converted(file := identify(plan), LoadOptions()) as same:
        assert same is file
    with pytest.raises(trt_async.InvalidInput, match="already fixed"), converted(file, FP16):
        pass
    double.write_bytes(double.read_bytes()[:-9])
    damaged = pytest.raises(trt_async.InvalidModel, match="export it again")
    with damaged, converted(identify(double), FP16):
        pass


def test_an_error_about_the_copy_names_the_original(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = save(tmp_path, "n (float[n, 4] x) => (float[n, 4] y) { h = Add(x, x)  y = Unheard(h) }")
    named = pytest.raises(trt_async.InvalidModel, match=rf"parse {path} \(converted to fp16\)")
    with named, converted(identify(path), FP16) as copy:
        build_file(copy.path, LoadOptions(ROWS), lambda event: None)


def test_a_missing_package_names_the_extra(tmp_path, double, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('No module named onnxruntime')")
    monkeypatch.syspath_prepend(tmp_path)
    missing = pytest.raises(trt_async.Unavailable, match="'precision' extra: No module named")
    with missing, converted(identify(double), FP16):
        pass
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(trt_async.Unavailable, match="'precision' extra: onnxruntime is not"):
        converter_version()


def test_the_converters_version_is_found_without_importing_it():
    result = python(
        "-c",
        "import sys; from trt_async.models.conversion import converter_version; "
        "print(converter_version(), {'onnx', 'onnxruntime'} & set(sys.modules))",
    )
    assert importlib.metadata.version("onnxruntime") in result.stdout
    assert result.stdout.endswith("set()\n")


@pytest.fixture
def stuck(external):
    """A pipe in place of the model's file, on which the converter waits while it is open."""
    file = identify(external)
    external.unlink()
    os.mkfifo(external)
    return file


def test_cancelling_kills_the_converter_and_leaves_nothing(stuck, scratch):
    options = LoadOptions(precision="fp16")

    def cancel_once_it_reads():
        pipe = stuck.path.open("wb", buffering=0)
        options.cancel.set()
        return pipe

    with ThreadPoolExecutor() as threads:
        opened = threads.submit(cancel_once_it_reads)
        with pytest.raises(trt_async.Closed), converted(stuck, options):
            pass
    assert os.listdir(scratch) == []
    with opened.result() as pipe, pytest.raises(BrokenPipeError):
        pipe.write(b"Nobody is left to read this.")


def test_the_converter_clears_up_after_a_parent_that_is_killed(stuck, scratch):
    code = f"""if True:
        from pathlib import Path
        from trt_async.backends import base
        from trt_async.models import files
        from trt_async.models import conversion
        options = base.LoadOptions(precision="fp16")
        with conversion.converted(files.ModelFile(Path({str(stuck.path)!r}), True), options):
            pass
        """
    environment = os.environ | {"TMPDIR": str(scratch)}
    parent = subprocess.Popen([sys.executable, "-c", code], env=environment)
    with parent, stuck.path.open("wb") as pipe:
        assert os.listdir(scratch)
        parent.kill()
        poll = select.poll()
        poll.register(pipe, select.POLLERR)
        poll.poll()  # Until the pipe has no reader.
    assert os.listdir(scratch) == []
