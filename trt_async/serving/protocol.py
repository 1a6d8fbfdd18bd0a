"""What the Open Inference Protocol, with Triton's extensions, has on both transports. No I/O."""

import math
from collections.abc import Container, Mapping
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
import numpy as np

from trt_async.errors import InvalidInput, InvalidType
from trt_async.models.signature import DTYPES, TensorSpec
from trt_async.serving.interface import Expected, ModelInfo, Models, NotFound
from trt_async.serving.strings import BYTES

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


def room_for_answer(expected: Expected, forms: Mapping[str, Form]) -> int:
    """The bytes to take for an answer. An output that has no form is binary."""
    size = expected.nbytes
    for name, form in forms.items():
        if not (form.binary or form.classes):
            size += math.prod(expected.shapes.get(name, ())) * TEXT_OUT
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
