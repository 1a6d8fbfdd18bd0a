"""What the Open Inference Protocol, with Triton's extensions, has on both transports. No I/O."""

import math
from collections.abc import Container, Mapping
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, InvalidType
from trt_async.models.signature import DTYPES, TensorSpec
from trt_async.serving.interface import ModelInfo, Models, NotFound

MAX_ENVELOPE = 1 << 16  # Bytes of JSON, not counting the tensors' data.
TEXT_OUT = 24  # The most bytes of JSON that we write for one value.

DATATYPES = {
    dtype: {"HALF": "FP16", "FLOAT": "FP32"}.get(name, name) for name, dtype in DTYPES.items()
}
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


def room_for_answer(
    info: ModelInfo, inputs: Mapping[str, NDArray[Any]], outputs: Mapping[str, object]
) -> int:
    """The bytes that the answer is sure to need, to reserve while the request can be refused.

    The keys of ``outputs`` are the wanted outputs. Each is binary, unless its value is a ``Form``
    that asks for JSON.
    """
    size = 0
    for name, form in outputs.items():
        spec = info.outputs[name]
        as_text = type(form) is Form and not (form.binary or form.classes)
        values = abs(math.prod(spec.shape))  # A dynamic axis counts as 1.
        size += values * (spec.dtype.itemsize + (TEXT_OUT if as_text else 0))
    if info.max_batch_size:
        for tensor in inputs.values():
            return size * min(len(tensor), info.max_batch_size) if tensor.ndim else size
    return size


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
