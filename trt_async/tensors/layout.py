"""Where the tensors of one execution lie in a buffer."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import Signature, TensorSpec
from trt_async.errors import InvalidInput
from trt_async.events import Shape

ALIGNMENT = 512


class Slot(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    size: int


class Packing:
    """Tensors side by side, so that one copy moves them all."""

    def __init__(self, tensors: Iterable[tuple[TensorSpec, Shape]]) -> None:
        self.slots: list[Slot] = []
        self.size = 0
        for spec, shape in tensors:
            offset = self.size + -self.size % ALIGNMENT
            size = math.prod(shape) * spec.dtype.itemsize
            self.slots.append(Slot(spec.name, spec.dtype, shape, offset, size))
            self.size = offset + size

    def views(self, buffer: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [np.ndarray(slot.shape, slot.dtype, buffer, slot.offset) for slot in self.slots]

    def addresses(self, start: int) -> dict[str, int]:
        return {slot.name: start + slot.offset for slot in self.slots}


def find_profile(signature: Signature, extents: Mapping[str, Shape]) -> int | None:
    """The first profile that takes these shapes, or for a shape tensor these values."""
    for index, ranges in enumerate(signature.profiles):
        if all(
            len(extent) == len(ranges[name][0])
            and all(
                low <= size <= high
                for low, size, high in zip(ranges[name][0], extent, ranges[name][2], strict=True)
            )
            for name, extent in extents.items()
        ):
            return index
    return None


def out_of_range(signature: Signature, extents: Mapping[str, Shape]) -> InvalidInput:
    culprits = [n for n in extents if find_profile(signature, {n: extents[n]}) is None]
    complaints = [
        f"input {name!r} has the {'values' if signature.inputs[name].is_shape_tensor else 'shape'} "
        f"{extents[name]}, expected "
        + " or ".join(
            str(low) if low == high else f"{low} to {high}"
            for low, _, high in (ranges[name] for ranges in signature.profiles)
        )
        for name in culprits or extents
    ]
    return InvalidInput(("" if culprits else "no one profile fits: ") + "; ".join(complaints))


class Layout:
    """Everything about an execution that a CUDA graph bakes in. Equal ``key``, same graph."""

    def __init__(self, signature: Signature, extents: dict[str, Shape], on_device: bool) -> None:
        profile = find_profile(signature, extents)
        if profile is None:
            raise out_of_range(signature, extents)
        self.profile = profile
        self.key = (on_device, *extents.values())
        self.on_device = on_device  # Some input or output is, so copies cannot be in the graph.
        specs = signature.inputs
        self.shapes = {n: extent for n, extent in extents.items() if not specs[n].is_shape_tensor}
        self.inputs = Packing((specs[name], shape) for name, shape in self.shapes.items())
        #: TensorRT reads shape tensors from host memory.
        self.values = {
            name: np.array(extent, specs[name].dtype)
            for name, extent in extents.items()
            if specs[name].is_shape_tensor
        }

    def addresses(self, start: int) -> dict[str, int]:
        on_host = {name: array.ctypes.data for name, array in self.values.items()}
        return self.inputs.addresses(start) | on_host
