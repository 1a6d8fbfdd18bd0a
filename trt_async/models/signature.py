"""A model's inputs and outputs, and the ranges of shapes that it accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from trt_async.errors import InvalidModel
from trt_async.events import Shape

Range = tuple[Shape, Shape, Shape]  # min, opt, max: of shapes, or of a shape tensor's values.
Profile = dict[str, Range]
Shapes = Mapping[str, Sequence[Sequence[int]]]
Axes = Mapping[str, Sequence[int]]  # min, opt, max: by the name that an ONNX file gives an axis.

#: The types that go in and come out, by TensorRT's names for them.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "INT8": np.dtype(np.int8),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "HALF": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FLOAT": np.dtype(np.float32),
}


def dtype_of(tensor: str, type_name: str) -> np.dtype[Any]:
    if type_name not in DTYPES:
        known = ", ".join(map(str, DTYPES.values()))
        raise InvalidModel(
            f"tensor {tensor!r} has the type {type_name}. Cast it, in the model, to one of {known}."
        )
    return DTYPES[type_name]


@dataclass(frozen=True)
class TensorSpec:
    """A dynamic axis is -1. The *values* of a shape tensor decide other tensors' shapes."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    is_shape_tensor: bool = False


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    profiles: tuple[Profile, ...]  # Each has a range for every input.
    #: The outputs that overwrite an input, and so have to be given its address.
    aliases: dict[str, str] = field(default_factory=dict)
    #: Profiles that the build added for speed. They take no shape that ``profiles`` do not, and
    #: come after those in the plan.
    small_batches: tuple[Profile, ...] = ()
