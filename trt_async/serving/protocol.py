"""What the Open Inference Protocol, with Triton's extensions, has on both transports. No I/O."""

import math
from collections.abc import Container, Mapping
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.models.signature import DTYPES, TensorSpec
from trt_async.scheduling.steps import LATER_BYTES, MOST_STEPS
from trt_async.serving.interface import (
    Estimate,
    Expected,
    ModelInfo,
    Models,
    NotFound,
    Tensor,
    Unsupported,
)
from trt_async.serving.strings import BYTES, Strings

MAX_ENVELOPE = 1 << 16  # Bytes of JSON, not counting the tensors' data.
TEXT_OUT = 24  # The most bytes of JSON that we write for one value.

DATATYPES: dict[np.dtype[Any], str] = {
    **{dtype: {"HALF": "FP16", "FLOAT": "FP32"}.get(name, name) for name, dtype in DTYPES.items()},
    # No engine has the rest.
    **{np.dtype(name): name.upper() for name in ("int16", "uint16", "uint32", "uint64")},
    np.dtype(np.float64): "FP64",
    BYTES: "BYTES",
}
#: As a model's configuration has them.
CONFIG_TYPES = {dtype: f"TYPE_{name}" for dtype, name in DATATYPES.items()} | {BYTES: "TYPE_STRING"}
EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "statistics",
)


class Form(msgspec.Struct, frozen=True, gc=False):
    """How an output is wanted."""

    binary: bool
    classes: int = 0


def version_of(model: str, text: str) -> int:
    """The number of the version that a request names, or 0 if it names none."""
    if not text:
        return 0
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput(f"the version of model {model!r} must be a number, got {text!r}")
    if not (number := int(text)):
        raise NotFound(f"model {model!r} has no version 0: versions count from 1")
    return number


def input_spec(info: ModelInfo, name: str, datatype: str, seen: Container[str]) -> TensorSpec:
    """Check an input's name and datatype. ``seen`` has the names of the inputs before it."""
    if (spec := info.inputs.get(name)) is None:
        raise InvalidInput(f"unknown input {name!r}, expected {list(info.inputs)}")
    if name in seen:
        raise InvalidInput(f"input {name!r} is given twice")
    if datatype != DATATYPES[spec.dtype]:
        raise InvalidType(
            f"input {name!r} has the datatype {datatype!r}, expected {DATATYPES[spec.dtype]!r}"
        )
    return spec


def check_one_response(info: ModelInfo) -> None:
    if info.decoupled:
        raise Unsupported(
            f"model {info.name!r} has the decoupled transaction policy, so it can be called only "
            "on a gRPC stream or by the route generate_stream"
        )


def view_of(data: Any, offset: int, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
    """A client's binary data as a tensor of numbers."""
    tensor = np.ndarray(shape, dtype, data, offset)  # TensorRT's hosts are all little-endian.
    if dtype.kind == "b" and tensor.view(np.uint8).max(initial=0) > 1:
        raise InvalidInput("a value does not fit bool, whose bytes are 0 or 1")
    return tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Its binary data, which is copied only if it is not in one piece."""
    return (tensor.data if isinstance(tensor, Strings) else tensor.ravel().view(np.uint8)).data


def room_for_answer(expected: Expected, forms: Mapping[str, Form], free: int) -> int:
    """The bytes to take for an answer, of a budget that has ``free`` beside the request's inputs.

    An output that has no form is binary. An estimate never makes a request too large to run,
    because only another answer could correct it.
    """
    size = expected.nbytes
    for name, form in forms.items():
        if not (form.binary or form.classes):
            each = 1 if expected.dtypes.get(name) == BYTES else TEXT_OUT
            size += math.prod(expected.shapes.get(name, ())) * each
    return min(size, max(free // 2, 0)) if type(expected) is Estimate else size


def room_for_steps(info: ModelInfo, expected: Expected) -> int:
    """An engine that generates keeps a window of outputs for a slow reader."""
    if info.kind != "engine" or not info.decoupled:
        return 0
    return 2 * min(MOST_STEPS * expected.nbytes, expected.nbytes + LATER_BYTES)


@cache
def server_version() -> str:
    try:
        return metadata.version("trt-async")
    except metadata.PackageNotFoundError:  # It is being run from a tree that is not installed.
        return "unknown"


def server_metadata() -> dict[str, Any]:
    return {"name": "trt-async", "version": server_version(), "extensions": list(EXTENSIONS)}


def model_metadata(models: Models, name: str, version: int) -> dict[str, Any]:
    info = models.find(name, version)
    return {
        "name": name,
        "versions": [str(each) for each in ([version] if version else models.versions(name))],
        "platform": info.platform,
        "inputs": describe(info.inputs),
        "outputs": describe(info.outputs),
    }


def describe(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": DATATYPES[spec.dtype], "shape": spec.shape}
        for name, spec in specs.items()
    ]
