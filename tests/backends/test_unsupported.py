"""What TensorRT-RTX cannot build: that the error says so, and that its remedy does build."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnxruntime import quantization

from tests.models import save
from trt_async import InvalidModel
from trt_async.backends.nvidia.building import build_file
from trt_async.models.options import LoadOptions

pytest.importorskip("tensorrt_rtx")

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.integers(-8, 8, (32, 32, 3, 3), np.int8)
CLASSIFIER = """classifier (float[1, 32, 8, 8] x) => (float[1, 16] y) {
    features = Conv(x, kernel, shift)  positive = Relu(features)
    flat = Flatten(positive)  y = Gemm(flat, w, bias) }"""

#: The options of ONNX Runtime's quantiser that the errors and the manual recommend.
FOR_RTX = {"op_types_to_quantize": ["MatMul", "Gemm"]}
EXTRA = {"ActivationSymmetric": True, "QuantizeBias": False}


def builds(path, **options):
    return bytes(build_file(path, LoadOptions(**options), lambda event: None))[1:4] == b"trt"


def refusal(path, **options):
    with pytest.raises(InvalidModel) as caught:
        builds(path, **options)
    return str(caught.value).partition("\nTensorRT: ")[0]


@pytest.fixture
def classifier(tmp_path):
    shapes = {"kernel": KERNEL.shape, "shift": 32, "w": (32 * 36, 16), "bias": 16}
    weights = {name: RANDOM.standard_normal(shape, "f") / 8 for name, shape in shapes.items()}
    return save(tmp_path, CLASSIFIER, **weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter([{"x": RANDOM.random((1, 32, 8, 8), "f")}])

    def get_next(self):
        return next(self._samples, None)


def quantised(path, extra=EXTRA, **options):
    copy = path.with_name("quantised.onnx")
    quantization.quantize_static(path, copy, Calibration(), extra_options=dict(extra), **options)
    return copy


@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_a_model_that_is_quantised_as_the_errors_say_builds(classifier, precision):
    assert builds(quantised(classifier, **FOR_RTX), precision=precision)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "convolution whose input and weights are both INT8.*op_types_to_quantize"),
        (FOR_RTX | {"extra": {"ActivationSymmetric": True}}, "int32.*'QuantizeBias': False"),
        (FOR_RTX | {"extra": {"QuantizeBias": False}}, "zero point.*'ActivationSymmetric': True"),
        ({"quant_format": quantization.QuantFormat.QOperator}, "integer operators.*QDQ"),
    ],
    ids=["convolution", "bias", "zero point", "operators"],
)
def test_each_departure_from_that_is_named(classifier, options, cause):
    path = quantised(classifier, **options)
    with pytest.raises(InvalidModel, match=cause) as caught:
        builds(path)
    assert "plugins=" not in str(caught.value)


def test_dynamic_quantisation_is_named(classifier):
    quantization.quantize_dynamic(classifier, copy := classifier.with_name("dynamic.onnx"))
    assert "quantize_static" in refusal(copy)


def convolution(folder, body, dtype=np.int8):
    text = f"""net (float[1, 32, 8, 8] x) => (float[1, 32, h, v] y) {{
        xq = QuantizeLinear(x, scale, zero)  xd = DequantizeLinear(xq, scale, zero)
        wd = DequantizeLinear(w, scale, zero)  {body} }}"""
    weights = {"w": KERNEL.astype("f").astype(dtype), "zero": np.zeros((), dtype)}
    return save(folder, text, scale=np.array(0.125, "f"), **weights)


@pytest.mark.parametrize(
    "body",
    [
        "y = ConvTranspose(xd, wd)",
        "pooled = MaxPool <kernel_shape = [2, 2]> (xd)  y = Conv(pooled, wd)",
        "turned = Transpose <perm = [0, 1, 3, 2]> (xd)  y = Conv(turned, wd)",
    ],
)
def test_other_forms_of_an_int8_convolution_are_named(tmp_path, body):
    assert "both INT8" in refusal(convolution(tmp_path, body))


def test_a_convolution_builds_with_int8_weights_alone_or_in_fp8(tmp_path):
    assert builds(convolution(tmp_path, "y = Conv(x, wd)"))
    assert builds(convolution(tmp_path, "y = Conv(xd, wd)", ml_dtypes.float8_e4m3fn))


def attention(keys, y):
    return f"""{y}_t = Transpose <perm = [0, 2, 1]> ({keys})  {y}_s = MatMul(x, {y}_t)
        {y}_p = Softmax({y}_s)  {y} = MatMul({y}_p, {keys})"""


DECODER = f"""decoder (float[n, length, 8] x, float[n, past, 8] cache)
    => (float[n, length, 8] y, float[n, total, 8] present) {{
    new = MatMul(x, w)  present = Concat <axis = 1> (cache, new)  {attention("present", "y")} }}"""
MERGED = f"""merged (float[n, length, 8] x, float[n, past, 8] cache, bool[1] use_cache_branch)
    => (float[n, length, 8] y, float[n, total, 8] present) {{
    y, present = If(use_cache_branch) <
        then_branch = later () => (float[n, length, 8] a, float[n, total, 8] all) {{
            new = MatMul(x, w)  all = Concat <axis = 1> (cache, new)  {attention("all", "a")} }},
        else_branch = first () => (float[n, length, 8] b, float[n, length, 8] own) {{
            own = MatMul(x, w)  {attention("own", "b")} }}> }}"""
RANGES = {"n": (1, 2, 4), "length": (1, 2, 8), "past": (0, 4, 16)}


def test_a_merged_decoder_is_named_and_builds_unmerged_or_with_one_batch_size(tmp_path):
    w = RANDOM.random((8, 8), "f")
    said = refusal(merged := save(tmp_path, MERGED, "merged.onnx", w=w), axes=RANGES)
    assert ("merged decoder" in said, "INT8" in said) == (True, False)
    assert builds(merged, axes=RANGES | {"n": (1, 1, 1)})
    assert builds(save(tmp_path, DECODER, w=w), axes=RANGES)


def merged_with(folder, nodes, dtype, text=MERGED):
    """The merged decoder, with a second output that these nodes make from an image."""
    text = text.replace("branch)\n    => (", "branch, float[1, 32, 8, 8] image)\n    => (", 1)
    text = text.replace("present) {", f"present, float[a, b, c, d] z) {{ {nodes}", 1)
    weights = {"kernel": KERNEL.astype("f").astype(dtype), "zero": np.zeros((), dtype)}
    return save(folder, text, w=RANDOM.random((8, 8), "f"), scale=np.array(0.125, "f"), **weights)


def test_only_a_construct_that_could_be_the_cause_is_blamed(tmp_path):
    conv = """q = QuantizeLinear(image, scale, zero)  d = DequantizeLinear(q, scale, zero)
        k = DequantizeLinear(kernel, scale, zero)  z = Conv(d, k)"""
    said = refusal(merged_with(tmp_path, conv, ml_dtypes.float8_e4m3fn), axes=RANGES)
    assert ("merged decoder" in said, "INT8" in said) == (True, False)

    fixed = re.sub(r"\b(n|length|past)\b", "2", MERGED)
    said = refusal(merged_with(tmp_path, conv, np.int8, fixed))
    assert ("merged decoder" in said, "INT8" in said) == (False, True)

    # TensorRT itself says what is wrong with this one.
    path = merged_with(tmp_path, "k = Cast <to = 1> (kernel)  z = Conv(image, k)", np.int8)
    assert refusal(path, axes=RANGES) == f"TensorRT cannot build {path}."
