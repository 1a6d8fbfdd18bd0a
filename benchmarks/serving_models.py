"""The two models of ``benchmarks.serving``: their inputs, their files and their CPU stand-ins."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks import models
from trt_async.models import sample

MAX_BATCH = 32
SAMPLES = 8

_weights = cache(sample._weights)  # ``sample.perceptron`` draws them anew for each call.


class Model(NamedTuple):
    plan: str  # Its name in ``benchmarks.models``.
    datatype: str
    dtype: type
    x: tuple[int, ...]  # Neither shape has the batch axis.
    y: tuple[int, ...]


MODELS = {
    "resnet50": Model("resnet50", "FP16", np.float16, models.IMAGE, (1000,)),
    "small": Model("small-batched", "FP32", np.float32, (256,), (16,)),
}


@cache
def samples(name):
    """Inputs of one row, whose answers are far apart."""
    if name == "resnet50":
        return models.images(SAMPLES)
    return list(np.random.default_rng(1).standard_normal((SAMPLES, 1, 256), np.float32))


def configuration(name):
    """What both servers are told in config.pbtxt. No request waits for a batch to fill."""
    model = MODELS[name]
    return f"""
        max_batch_size: {MAX_BATCH}
        input {{ name: "x" data_type: TYPE_{model.datatype} dims: {list(model.x)} }}
        output {{ name: "y" data_type: TYPE_{model.datatype} dims: {list(model.y)} }}
        dynamic_batching {{ }}
    """


def stand_in(name, x):
    """In place of ResNet-50 it picks 1,000 pixels, so that only its sizes are alike."""
    if name == "resnet50":
        return x.reshape(len(x), -1)[:, :150_000:150]
    w = _weights()
    return np.maximum(x @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"]


def save_stand_in(name, path):
    import onnx

    if name == "small":
        sample.save_perceptron(path)
    else:
        text = """<ir_version: 10, opset_import: ["": 21]>
        pixels (float16[n, 3, 224, 224] x) => (float16[n, 1000] y)
        <int64[1] start = {0}, int64[1] stop = {150000}, int64[1] axis = {1}, int64[1] by = {150}>
        { flat = Flatten(x)  y = Slice(flat, start, stop, axis, by) }"""
        onnx.save(onnx.parser.parse_model(text), path)
    return path
