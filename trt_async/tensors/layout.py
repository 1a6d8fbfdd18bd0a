"""Where the tensors of one execution lie in a buffer."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.signature import Profile, Range, Signature, TensorSpec
from trt_async.scheduling.work import Bucket, Group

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

    def addresses(self, start: int) -> dict[str, int]:
        return {slot.name: start + slot.offset for slot in self.slots}


def find_profile(signature: Signature, extents: Mapping[str, Shape]) -> int | None:
    """The best profile that takes these shapes, or for a shape tensor these values."""
    return _nearest(signature.profiles, extents)


def _nearest(profiles: Iterable[Profile], extents: Mapping[str, Shape]) -> int | None:
    """Kernels are chosen for a profile's ``opt``. So of those that fit, take the one whose ``opt``
    is nearest, by Manhattan distance as Triton does, and the first of equals."""
    distances = {
        index: sum(
            abs(size - best)
            for name, extent in extents.items()
            for size, best in zip(extent, ranges[name][1], strict=True)
        )
        for index, ranges in enumerate(profiles)
        if all(_fits(extent, ranges[name]) for name, extent in extents.items())
    }
    return min(distances, key=distances.__getitem__, default=None)


def _fits(extent: Shape, bounds: Range) -> bool:
    low, _, high = bounds
    return len(extent) == len(low) and all(
        least <= size <= most for least, size, most in zip(low, extent, high, strict=True)
    )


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


#: For each output that a request wants, whether it stays on the GPU.
Placement = Mapping[str, bool]


class Layout(Bucket):
    """Everything about an execution that a CUDA graph bakes in.

    ``extents`` has each input's shape or, for a shape tensor, its values. With ``rows``, the first
    axis of the ``joined`` inputs is a batch, and the other inputs are settings. With none, the
    execution is one request's, whole. The harness itself gives the ``supplied`` inputs.
    """

    group: Group
    state: Packing | None = None  # Of the supplied inputs, if it is for steps.

    def __init__(
        self,
        signature: Signature,
        extents: dict[str, Shape],
        rows: int = 0,
        joined: frozenset[str] = frozenset(),
        supplied: frozenset[str] = frozenset(),
    ) -> None:
        self._signature = signature
        self.extents = extents
        self._supplied = supplied
        specs = signature.inputs
        self.shapes = {n: extent for n, extent in extents.items() if not specs[n].is_shape_tensor}
        self.batched = rows > 0
        self.joined = joined
        super().__init__(rows or 1, tuple(extents.values()))

    @property
    def signature(self) -> Signature:
        return self._signature

    # Most of a group's layouts are never used if its shape is rare, so the rest is made late.

    @cached_property
    def profile(self) -> int:
        """Its index in the plan."""
        signature = self._signature
        profile = _nearest(signature.profiles + signature.small_batches, self.extents)
        if profile is None:
            raise out_of_range(signature, self.extents)
        return profile

    @cached_property
    def inputs(self) -> Packing:
        specs, supplied = self._signature.inputs, self._supplied
        return Packing((specs[n], shape) for n, shape in self.shapes.items() if n not in supplied)

    @cached_property
    def given_shapes(self) -> dict[str, Shape]:
        """Those of the inputs that callers give, for the log."""
        return {slot.name: slot.shape for slot in self.inputs.slots}

    @cached_property
    def _values(self) -> dict[str, NDArray[Any]]:
        """TensorRT reads shape tensors from host memory, for as long as a context is bound."""
        return {
            name: np.array(extent, self._signature.inputs[name].dtype)
            for name, extent in self.extents.items()
            if name not in self.shapes
        }

    def addresses(self, start: int) -> dict[str, int]:
        on_host = {name: array.ctypes.data for name, array in self._values.items()}
        return self.inputs.addresses(start) | on_host
