"""The models that are served: their inputs, their files and their stand-ins for the CPU."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks import encoder, models, networks
from benchmarks.serving import payloads
from trt_async.models import sample

SAMPLES = 8

#: Each type by its name in the protocol, in ONNX's text form, and as a number in ONNX.
_TYPES = {
    np.uint8: ("UINT8", "uint8", 2),
    np.float16: ("FP16", "float16", 10),
    np.float32: ("FP32", "float", 1),
    np.int64: ("INT64", "int64", 7),
    np.object_: ("BYTES", "string", 8),
}

_WAVES = np.linspace(0.01, 1, encoder.WIDTH, dtype=np.float32)
_weights = cache(sample._weights)  # ``sample.perceptron`` draws them anew for each call.


class Tensor(NamedTuple):
    dtype: type
    shape: tuple[int, ...]  # It has no batch axis.

    @property
    def datatype(self):
        return _TYPES[self.dtype][0]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def nbytes(self):
        return self.size * np.dtype(self.dtype).itemsize


class Model(NamedTuple):
    plan: str | None  # This is its name in ``benchmarks.models``. A pipeline has none.
    max_batch: int
    x: Tensor
    y: Tensor


def _resnet50(plan, dtype):
    return Model(plan, 32, Tensor(dtype, models.IMAGE), Tensor(dtype, (1000,)))


MODELS = {
    "resnet50": _resnet50("resnet50", np.float16),
    "resnet50fp32": _resnet50("resnet50-fp32", np.float32),  # Triton takes no fp16 in JSON.
    "small": Model("small-batched", 32, Tensor(np.float32, (256,)), Tensor(np.float32, (16,))),
    "detector": Model(
        "detector", 8, Tensor(np.uint8, (640, 640, 3)), Tensor(np.float32, (84, 8400))
    ),
    "minilm": Model(
        "encoder-unpooled",
        32,
        Tensor(np.int64, (encoder.SHORT,)),
        Tensor(np.float32, (encoder.SHORT, encoder.WIDTH)),
    ),
    "py_echo": Model(None, 32, Tensor(np.float32, (16,)), Tensor(np.float32, (16,))),
    "py_embed": Model(None, 32, Tensor(np.object_, (1,)), Tensor(np.float32, (encoder.WIDTH,))),
    "py_classify": Model(None, 32, Tensor(np.object_, (1,)), Tensor(np.float32, (2, 5))),
}


@cache
def samples(name):
    """Inputs of one row, whose answers are far apart."""
    x, random = MODELS[name].x, np.random.default_rng(1)
    if name in ("small", "py_echo"):
        return list(random.standard_normal((SAMPLES, 1, *x.shape), x.dtype))
    if x.dtype is np.object_:
        made = payloads.texts if name == "py_embed" else payloads.jpegs
        return [np.array([[each]], object) for each in made(SAMPLES)]
    if name in ("detector", "minilm"):
        return list(random.integers(256, size=(SAMPLES, 1, *x.shape), dtype=x.dtype))
    return [image.astype(x.dtype) for image in models.images(SAMPLES)]


def configuration(model, scheduling="dynamic_batching { }"):
    """What both servers are told in config.pbtxt. No request waits for a batch to fill."""
    tensors = declaration("input", "x", model.x) + declaration("output", "y", model.y)
    return f"max_batch_size: {model.max_batch}\n{tensors}{scheduling}\n"


def declaration(side, name, tensor):
    datatype = tensor.datatype.replace("BYTES", "STRING")
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(tensor.shape)} }}\n'


def files(names, dry_run, folder):
    """The file of each model, by its name. Plans that are missing are built side by side."""
    if dry_run:
        return {name: _save_stand_in(name, folder / f"{name}.onnx") for name in names}
    with ThreadPoolExecutor() as threads:
        plans = threads.map(models.plan, [MODELS[name].plan for name in names])
        return dict(zip(names, plans, strict=True))


def stand_in(name, batch):
    """The small model is itself. The others are like their engines only in their sizes."""
    if name == "small":
        w = _weights()
        return np.maximum(batch @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"]
    if name == "minilm":
        return np.sin(batch[..., None].astype(np.float32) * _WAVES)
    _, _, x, y = MODELS[name]
    picked = batch.reshape(len(batch), -1)[:, :: x.size // y.size][:, : y.size]
    return picked.astype(y.dtype).reshape(-1, *y.shape)


def _save_stand_in(name, path):
    if name == "small":
        sample.save_perceptron(path)
        return path
    _, _, x, y = MODELS[name]
    given, returned = (f"{_TYPES[t.dtype][1]}[n, {', '.join(map(str, t.shape))}]" for t in (x, y))
    if name == "minilm":
        text = f"""waves ({given} x) => ({returned} y) <int64[1] last = {{2}}> {{
            cast = Cast<to = 1>(x)  ids = Unsqueeze(cast, last)  a = Mul(ids, w)  y = Sin(a) }}"""
        networks.save(text, {"w": _WAVES}, path)
        return path
    text = f"""pixels ({given} x) => ({returned} y) {{
        flat = Flatten(x)  picked = Slice(flat, start, stop, axis, step)
        cast = Cast<to = {_TYPES[y.dtype][2]}>(picked)  y = Reshape(cast, shape) }}"""
    step = x.size // y.size
    constants = {"start": [0], "stop": [step * y.size], "axis": [1], "step": [step]}
    constants["shape"] = [-1, *y.shape]
    networks.save(text, {key: np.array(value) for key, value in constants.items()}, path)
    return path
