"""From the caller's arguments to a request that is known to be good."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.signature import Signature, TensorSpec
from trt_async.errors import Error, InvalidInput, InvalidType
from trt_async.events import Shape, Submitted
from trt_async.execution.device import Resources
from trt_async.owners import Trace
from trt_async.runtime.native import Wakeup
from trt_async.runtime.room import Shortage
from trt_async.tensors import dlpack
from trt_async.tensors.inputs import convert
from trt_async.tensors.layout import Layout, find_profile, out_of_range
from trt_async.tensors.padding import Padding, resized, round_up, row_buckets

T = TypeVar("T")

_REMEMBERED_FORMS = 4096


@dataclass(frozen=True, slots=True)
class Form:
    """What follows from a request's shapes alone, worked out once for each."""

    layout: Layout  # For running it alone.
    group: object  # Requests of one group can be joined. None if it always runs alone.
    rows: int
    padding: int  # The positions that are added to its length.
    device_outputs: bool
    exact: bool  # Alone, it fills its layout with no padding.


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """The loop's side of one ``infer``. A worker writes only ``outputs`` and ``trace``."""

    id: int
    tensors: list[Any]  # In the order of the layout's slots.
    form: Form
    arrived: float = field(default_factory=time.perf_counter)
    outputs: dict[str, Any] = field(init=False)
    error: Error | None = None
    done: bool = False
    alone: bool = False  # It must not share an execution, whatever its form allows.
    shortage: Shortage | None = None  # Once it has been refused memory.
    job: Any = None  # While it has a lane.
    wakeup: Wakeup | None = None
    context: dict[str, Any] | None = None
    copy: tuple[Collection[str], int] | None = None  # The debug tensors to copy, and a byte cap.
    trace: Trace | None = None
    produced: bool = False  # Another library's work on its inputs is on record.


class Admission:
    """Checks inputs against the model. Nothing that it refuses has touched a lane."""

    def __init__(
        self,
        shared: Resources,
        signature: Signature,
        max_batch: int | None,
        lengths: Padding | None,
    ) -> None:
        self._shared = shared
        self._signature = signature
        self._specs = list(signature.inputs.values())
        self.max_batch = max_batch
        self.lengths = lengths
        self.row_buckets = row_buckets(max_batch) if max_batch else ()
        self._forms: dict[object, Form] = {}
        self._layouts: dict[object, Layout] = {}

    def admit(self, inputs: Mapping[str, Any], device_outputs: bool, number: int) -> Request:
        tensors, extents, on_device = [], [], device_outputs
        try:
            if len(inputs) != len(self._specs):
                raise KeyError
            given = [inputs[spec.name] for spec in self._specs]
        except (KeyError, TypeError, IndexError):
            raise self._wrong_names(inputs) from None
        for spec, tensor in zip(self._specs, given):  # noqa: B905 (strict costs time here)
            if type(tensor) is not np.ndarray or tensor.dtype is not spec.dtype:
                tensor = convert(self._shared, spec, tensor)
                on_device |= type(tensor) is dlpack.Borrowed
            if spec.is_shape_tensor:
                extents.append(_values(spec, tensor))
            else:
                tensors.append(tensor)
                extents.append(tensor.shape)
        key = (on_device, device_outputs, *extents)
        form = self._forms.get(key) or _remember(
            self._forms, key, self._form(extents, on_device, device_outputs)
        )
        request = Request(number, tensors, form)
        if on_device and number:
            self._record_producers(request)
        return request

    def _record_producers(self, request: Request) -> None:
        journal, streams = self._shared.journal, set[int]()
        for tensor in request.tensors:
            if type(tensor) is dlpack.Borrowed:
                streams.update(
                    tensor.unordered if tensor.allocation else [self._shared.intake.handle]
                )
        for stream in streams:
            written = (-request.id,)
            journal.emit(Submitted(journal.stream_id(stream), "producer", written, written))
            request.produced = True

    def example(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Check an example as a request would be checked, and copy it."""
        try:
            request = self.admit(inputs, False, number=0)
        except (InvalidInput, InvalidType) as error:
            raise type(error)(f"in the example, {error}") from error
        layout = request.form.layout
        if layout.on_device:
            raise InvalidType("an example's tensors must be on the host")
        arrays = dict(zip(layout.shapes, request.tensors, strict=True)) | layout.values
        return {
            spec.name: np.array(arrays[spec.name], spec.dtype).reshape(
                spec.shape if spec.is_shape_tensor else arrays[spec.name].shape
            )
            for spec in self._specs
        }

    def joined(self, form: Form, rows: int) -> Layout:
        """The layout for ``rows`` rows of a group, padded to a bucket where one fits."""
        key = (form.group, rows)
        if layout := self._layouts.get(key):
            return layout
        extents = self._padded_rows(form.layout.shapes, rows)
        assert extents is not None
        return _remember(
            self._layouts, key, Layout(self._signature, extents, form.layout.on_device)
        )

    def batches_like(self, request: Request) -> list[tuple[Layout, Request]]:
        """Every layout in which such a request may run, largest first, each with a stand-in."""
        form = request.form
        if form.group is None:
            return [(form.layout, request)]
        row = [_first_row(tensor) for tensor in request.tensors]
        stand_in = Request(request.id, row, replace(form, rows=1, exact=False))
        most = self.most_rows(form)
        sizes = sorted({min(rows, most) for rows in self.row_buckets}, reverse=True)
        return [(self.joined(form, rows), stand_in) for rows in sizes]

    def most_rows(self, form: Form) -> int:
        """How many rows of a group one execution can take."""
        shapes = form.layout.shapes
        reach = (
            min(ranges[name][2][0] for name in shapes)
            for ranges in self._signature.profiles
            if all(
                low <= size <= high
                for name, shape in shapes.items()
                for low, size, high in zip(
                    ranges[name][0][1:], shape[1:], ranges[name][2][1:], strict=True
                )
            )
        )
        return min(self.max_batch or 0, max(reach))

    def _padded_rows(self, shapes: dict[str, Shape], rows: int) -> dict[str, Shape] | None:
        least = (max(low[0] for low, _, _ in r.values()) for r in self._signature.profiles)
        for size in (round_up(rows, self.row_buckets), rows, *sorted(n for n in least if n > rows)):
            extents = {name: resized(shape, 0, size) for name, shape in shapes.items()}
            if find_profile(self._signature, extents) is not None:
                return extents
        return None

    def _form(self, given: list[Shape], on_device: bool, device_outputs: bool) -> Form:
        signature = self._signature
        extents = true = dict(zip(signature.inputs, given, strict=True))
        if find_profile(signature, true) is None:
            raise out_of_range(signature, true)

        padding = 0
        if self.lengths and not on_device:  # Padding a row on the GPU would need a kernel.
            axis, fill = self.lengths.axis, self.lengths.fill
            own = _agreed({name: true[name][axis] for name in fill}, f"axis {axis}")
            size = round_up(own, self.lengths.sizes)
            padded = {n: resized(s, axis, size) if n in fill else s for n, s in true.items()}
            if size != own and find_profile(signature, padded) is not None:
                extents, padding = padded, size - own

        group, rows = None, 0
        if self.max_batch:
            rows = _agreed({name: shape[0] for name, shape in true.items()}, "the batch axis")
            if 0 < rows <= self.max_batch:
                group = (on_device, device_outputs, *(shape[1:] for shape in extents.values()))
                extents = self._padded_rows(extents, rows) or extents
        layout = Layout(signature, extents, on_device)
        return Form(layout, group, rows, padding, device_outputs, exact=extents == true)

    def _wrong_names(self, inputs: object) -> Error:
        names = list(self._signature.inputs)
        if not isinstance(inputs, Mapping):
            return InvalidType(f"inputs is a {type(inputs).__name__}, expected a dict of {names}")
        faults = {
            "missing": [name for name in names if name not in inputs],
            "unknown": [name for name in inputs if name not in names][:16],
        }
        found = ", ".join(f"{fault} {which}" for fault, which in faults.items() if which)
        return InvalidInput(f"wrong inputs: {found}; expected {names}")


def _values(spec: TensorSpec, tensor: Any) -> Shape:
    if type(tensor) is dlpack.Borrowed:
        raise InvalidInput(f"input {spec.name!r} is a shape tensor, and must be on the host")
    if tensor.shape != spec.shape:
        raise InvalidInput(
            f"input {spec.name!r} has the shape {tensor.shape}, expected {spec.shape}"
        )
    return tuple(tensor.reshape(-1).tolist())


def _first_row(tensor: Any) -> Any:
    if type(tensor) is dlpack.Borrowed:
        return replace(tensor, shape=resized(tensor.shape, 0, 1))
    return tensor[:1]


def _agreed(sizes: dict[str, int], axis: str) -> int:
    if len(set(sizes.values())) > 1:
        raise InvalidInput(f"the inputs must agree on {axis}, got {sizes}")
    return next(iter(sizes.values()))


def _remember(cache: dict[object, T], key: object, value: T) -> T:
    if len(cache) >= _REMEMBERED_FORMS:
        cache.clear()
    cache[key] = value
    return value
