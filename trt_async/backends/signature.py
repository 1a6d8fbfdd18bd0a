"""A model's inputs and outputs, and the ranges of shapes that it accepts."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trt_async.errors import InvalidInput, InvalidModel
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


def resolve_profiles(
    inputs: Mapping[str, TensorSpec],
    shapes: Shapes | Sequence[Shapes] | None,
    max_batch: int | None,
) -> tuple[Profile, ...]:
    """Check the ranges given for an ONNX file, and fill in those that go without saying."""
    given = list(shapes) if isinstance(shapes, list | tuple) and shapes else [shapes or {}]
    profiles = []
    for ranges in given:
        if not isinstance(ranges, Mapping):
            raise InvalidInput("shapes is {name: (min, opt, max)}, or a list of such profiles")
        if strangers := [name for name in ranges if name not in inputs]:
            raise InvalidInput(f"shapes names {strangers}, but the inputs are {list(inputs)}")
        profiles.append(
            {
                name: _checked(spec, ranges[name]) if name in ranges else _implied(spec, max_batch)
                for name, spec in inputs.items()
            }
        )
    return tuple(profiles)


def _implied(spec: TensorSpec, max_batch: int | None) -> Range:
    if not spec.is_shape_tensor:
        if -1 not in spec.shape:
            return (spec.shape, spec.shape, spec.shape)
        if max_batch and -1 not in (row := spec.shape[1:]):
            return ((1, *row), (max_batch, *row), (max_batch, *row))
    kind = "a shape tensor" if spec.is_shape_tensor else f"dynamic, {spec.shape}"
    what = "values" if spec.is_shape_tensor else "shapes"
    raise InvalidInput(
        f"input {spec.name!r} is {kind}. Give the range of its {what}: "
        f"shapes={{{spec.name!r}: (min, opt, max)}}, or --minShapes, --optShapes and --maxShapes."
    )


def _checked(spec: TensorSpec, given: Sequence[Sequence[int]]) -> Range:
    about = f"the range of {spec.name!r}"
    try:
        low, best, high = (tuple(map(operator.index, bound)) for bound in given)
    except (TypeError, ValueError):
        raise InvalidInput(f"{about} is (min, opt, max), each a tuple, got {given!r}") from None
    fixed = (-1,) * int(np.prod(spec.shape)) if spec.is_shape_tensor else spec.shape
    for bound in (low, best, high):
        if len(bound) != len(fixed) or any(
            axis not in (-1, size) for axis, size in zip(fixed, bound, strict=True)
        ):
            raise InvalidInput(f"{about} must have the form {fixed}, got {bound}")
    least = -(2**63) if spec.is_shape_tensor else 0
    if not all(least <= a <= b <= c < 2**31 for a, b, c in zip(low, best, high, strict=True)):
        raise InvalidInput(f"{about} needs 0 <= min <= opt <= max < 2**31, got {given!r}")
    return (low, best, high)
