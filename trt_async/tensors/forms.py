"""What follows from a request's shapes alone: its group, its padding and its layouts."""

import copy
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.scheduling.work import Group
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.inputs import extents_of, wrong_names
from trt_async.tensors.layout import Layout, Placement, find_profile, out_of_range
from trt_async.tensors.padding import Padding, resized, round_up, row_buckets, with_rows
from trt_async.tensors.settings import row_inputs


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    group: Group
    rows: int
    nbytes: int
    padding: int  # The positions that are added to its length.
    length: int  # Its own size on the axis of the length buckets.
    placement: Placement


class Forms:
    """Finds each request's ``Form``, from any thread.

    Equal shapes get the same group for as long as anything refers to that group.
    """

    def __init__(
        self, signature: Signature, max_batch: int | None, lengths: Padding | None
    ) -> None:
        self.signature = signature
        self._max_batch = max_batch
        self._lengths = lengths
        self._joined = row_inputs(signature.inputs, signature.profiles)
        on_lanes = [spec for spec in signature.inputs.values() if not spec.is_shape_tensor]
        #: The settings that a call holds, by their places among its tensors. Shape tensors are
        #: not among them, for their values are part of a layout.
        self.settings = {
            index: spec.dtype
            for index, spec in enumerate(on_lanes)
            if max_batch and spec.name not in self._joined
        }
        self._groups: WeakValueDictionary[object, Group] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, given: dict[str, Shape], placement: Placement, *, whole: bool = False) -> Form:
        """``given`` has each input's shape, or a shape tensor's values. A ``whole`` request is
        neither split nor joined."""
        signature, rows = self.signature, 0
        joined = {name: shape for name, shape in given.items() if name in self._joined}
        if self._max_batch and not whole and all(joined.values()):
            rows = _agreed({name: shape[0] for name, shape in joined.items()}, "the batch axis")
        if not (self._sizes(given) if rows else find_profile(signature, given) is not None):
            raise out_of_range(signature, given)

        extents, own, padding = given, 0, 0
        if self._lengths:
            axis, fill = self._lengths.axis, self._lengths.fill
            own = _agreed({name: given[name][axis] for name in fill}, f"axis {axis}")
            size = round_up(own, self._lengths.sizes)
            padded = {n: resized(s, axis, size) if n in fill else s for n, s in given.items()}
            if self._sizes(padded) if rows else find_profile(signature, padded) is not None:
                extents, padding = padded, size - own

        group = self._group(extents, batched=rows > 0)
        nbytes = sum(
            math.prod(given[name]) * spec.dtype.itemsize
            for name, spec in signature.inputs.items()
            if not spec.is_shape_tensor
        )
        return Form(group, rows or 1, nbytes, padding, own, placement)

    def of_arrays(self, inputs: Mapping[str, Any]) -> Form:
        """The form of a request that wants every output on the host.

        Similar requests get the same layouts for as long as this form, or any of theirs, is kept.
        """
        if set(inputs) != set(self.signature.inputs):
            raise wrong_names(self.signature, inputs)
        placement = dict.fromkeys(self.signature.outputs, False)
        return self.of(extents_of(self.signature, inputs), placement)

    def group_by_settings(self, form: Form, tensors: list[Any]) -> Group:
        """Return the group of the calls that have this form and these settings.

        The group shares the form's layouts, and so its graphs. It lives only as long as such a call
        does.

        Each setting in ``tensors`` is replaced by a copy. A batch runs with the settings of one of
        its calls, whose caller may cancel that call and then write to them.
        """
        shared, values = form.group, []
        for index, dtype in self.settings.items():
            tensor = tensors[index]
            if type(tensor) is Borrowed:  # To compare it would mean waiting for the GPU.
                return copy.copy(shared)
            values.append(tensor.astype(dtype, copy=False).tobytes())
            tensors[index] = np.ndarray(tensor.shape, dtype, values[-1])
        key = (shared, *values)
        with self._lock:
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = copy.copy(shared)
        return group

    def _group(self, extents: dict[str, Shape], *, batched: bool) -> Group:
        joined = self._joined if batched else frozenset()
        key = (batched, *(shape[name in joined :] for name, shape in extents.items()))
        with self._lock:
            if (group := self._groups.get(key)) is None:
                sizes = self._sizes(extents) if batched else []
                layouts = [
                    Layout(self.signature, with_rows(extents, joined, rows), rows, joined)
                    for rows in sizes
                ] or [Layout(self.signature, extents)]
                capacity = min(self._max_batch or 1, layouts[-1].rows)
                group = self._groups[key] = Group(tuple(layouts), capacity)
                for layout in layouts:  # A graph keeps its layout, and must keep the group too.
                    layout.group = group
        return group

    def _sizes(self, shapes: dict[str, Shape]) -> list[int]:
        assert self._max_batch
        return batch_sizes(self.signature, self._joined, shapes, self._max_batch)


def batch_sizes(
    signature: Signature, joined: frozenset[str], shapes: dict[str, Shape], max_batch: int
) -> list[int]:
    """The batch sizes for rows like these: the buckets, or the nearest that the model takes."""
    spans = [
        (max(1, *(r[name][0][0] for name in joined)), min(r[name][2][0] for name in joined))
        for r in signature.profiles
        if all(_within(shapes[n], low, top, n in joined) for n, (low, _, top) in r.items())
    ]
    sizes = set()
    for wanted in row_buckets(max_batch):
        near = [min(max(wanted, least), most) for least, most in spans if least <= most]
        above = [size for size in near if size >= wanted]
        if near:
            sizes.add(min(above) if above else max(near))
    return sorted(sizes)


def _within(shape: Shape, low: Shape, high: Shape, first: int) -> bool:
    """Whether the shape is within its range, on every axis from ``first`` on."""
    return len(shape) == len(low) and all(
        least <= size <= most
        for least, size, most in zip(low[first:], shape[first:], high[first:], strict=True)
    )


def _agreed(sizes: dict[str, int], axis: str) -> int:
    if len(set(sizes.values())) > 1:
        raise InvalidInput(f"the inputs must agree on {axis}, got {sizes}")
    return next(iter(sizes.values()))
