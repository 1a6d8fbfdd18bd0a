"""Where the tensors of a request, and of its answer, lie in its block of shared memory."""

import math
from collections.abc import Iterable
from typing import Any, Self

import msgspec
import numpy as np

from trt_async.events import Shape
from trt_async.serving.frontends.arena import block_size
from trt_async.serving.frontends.messages import CODES, TYPES, Packed
from trt_async.serving.frontends.packing import aligned
from trt_async.serving.interface import Expected, Inference

Described = tuple[str, np.dtype[Any], Shape]  # A tensor's name, type and shape.


class Placed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str
    code: int  # Of its type.
    shape: Shape
    offset: int
    size: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return TYPES[self.code]

    @property
    def packed(self) -> Packed:
        return self.name, self.code, self.shape, (self.offset, self.offset + self.size)


class Format(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Like requests share one. It is sent already encoded, and is known again by those bytes.

    That of a Python model or an ensemble places no tensors, so requests of all shapes and lengths
    share it if their blocks have one size. Their tensors are packed, first inputs and then outputs.
    """

    model: str
    version: int
    wanted: tuple[str, ...] | None
    inputs: list[Placed]
    outputs: list[Placed]  # As they are expected.
    block: int

    @classmethod
    def of(cls, request: Inference, expected: Expected) -> Self:
        inputs, end = placed(((n, x.dtype, x.shape) for n, x in request.inputs.items()), 0)
        shapes, dtypes = expected.shapes, expected.dtypes
        outputs, end = placed(((name, dtypes[name], shapes[name]) for name in shapes), end)
        return cls(
            request.model, request.version, request.outputs, inputs, outputs, block_size(end)
        )


def placed(tensors: Iterable[Described], end: int) -> tuple[list[Placed], int]:
    """Their places, one after another from ``end`` on, and the new end."""
    places = []
    for name, dtype, shape in tensors:
        offset, size = aligned(end), math.prod(shape) * dtype.itemsize
        places.append(Placed(name, CODES[dtype], shape, offset, size))
        end = offset + size
    return places, end
