"""What follows from a request's shapes alone: its group, its padding and its layouts."""

import math
import threading
from dataclasses import dataclass
from weakref import WeakValueDictionary

from trt_async.backends.signature import Signature
from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.scheduling.work import Bucket, Group
from trt_async.tensors.layout import Layout, Placement, find_profile, out_of_range
from trt_async.tensors.padding import Padding, resized, round_up, row_buckets


@dataclass(frozen=True, slots=True)
class Form:
    group: Group
    rows: int
    nbytes: int
    padding: int  # The positions that are added to its length.
    alone: Bucket | None  # The layout in which it runs by itself. None if it has to be split.
    fills: Bucket | None  # The same, if nothing is added to it there.


class Forms:
    """Safe from any thread. Equal shapes get the same group for as long as anything uses it."""

    def __init__(
        self, signature: Signature, max_batch: int | None, lengths: Padding | None
    ) -> None:
        self._signature = signature
        self._max_batch = max_batch
        self._lengths = lengths
        self._groups: WeakValueDictionary[object, Group] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, given: dict[str, Shape], placement: Placement, *, whole: bool = False) -> Form:
        """``given`` has each input's shape, or a shape tensor's values. A ``whole`` request is
        neither split nor joined."""
        signature, rows = self._signature, 0
        if self._max_batch and not whole and all(given.values()):
            rows = _agreed({name: shape[0] for name, shape in given.items()}, "the batch axis")
        if not (self._sizes(given) if rows else find_profile(signature, given) is not None):
            raise out_of_range(signature, given)

        extents, padding = given, 0
        if self._lengths:
            axis, fill = self._lengths.axis, self._lengths.fill
            own = _agreed({name: given[name][axis] for name in fill}, f"axis {axis}")
            size = round_up(own, self._lengths.sizes)
            padded = {n: resized(s, axis, size) if n in fill else s for n, s in given.items()}
            if self._sizes(padded) if rows else find_profile(signature, padded) is not None:
                extents, padding = padded, size - own

        group = self._group(extents, placement, batched=rows > 0)
        nbytes = sum(
            math.prod(given[name]) * spec.dtype.itemsize
            for name, spec in signature.inputs.items()
            if not spec.is_shape_tensor
        )
        rows = rows or 1
        alone = group.bucket_for(rows) if rows <= group.capacity else None
        fills = alone if alone and alone.rows == rows and not padding else None
        return Form(group, rows, nbytes, padding, alone, fills)

    def _group(self, extents: dict[str, Shape], placement: Placement, *, batched: bool) -> Group:
        key = (placement, batched, *(shape[batched:] for shape in extents.values()))
        with self._lock:
            if (group := self._groups.get(key)) is None:
                sizes = self._sizes(extents) if batched else []
                layouts = [
                    Layout(self._signature, _with_rows(extents, rows), placement, rows)
                    for rows in sizes
                ] or [Layout(self._signature, extents, placement)]
                capacity = min(self._max_batch or 1, layouts[-1].rows)
                group = self._groups[key] = Group(tuple(layouts), capacity)
        return group

    def _sizes(self, shapes: dict[str, Shape]) -> list[int]:
        """The batch sizes for rows like these: the buckets, or the nearest that the model takes."""
        assert self._max_batch
        spans = [
            (max(1, *(low[0] for low, _, _ in r.values())), min(top[0] for _, _, top in r.values()))
            for r in self._signature.profiles
            if all(_within(shapes[name], low, top) for name, (low, _, top) in r.items())
        ]
        sizes = set()
        for wanted in row_buckets(self._max_batch):
            near = [min(max(wanted, least), most) for least, most in spans if least <= most]
            above = [size for size in near if size >= wanted]
            if near:
                sizes.add(min(above) if above else max(near))
        return sorted(sizes)


def _within(shape: Shape, low: Shape, high: Shape) -> bool:
    """On every axis but the first."""
    return len(shape) == len(low) and all(
        least <= size <= most
        for least, size, most in zip(low[1:], shape[1:], high[1:], strict=True)
    )


def _with_rows(shapes: dict[str, Shape], rows: int) -> dict[str, Shape]:
    return {name: resized(shape, 0, rows) for name, shape in shapes.items()}


def _agreed(sizes: dict[str, int], axis: str) -> int:
    if len(set(sizes.values())) > 1:
        raise InvalidInput(f"the inputs must agree on {axis}, got {sizes}")
    return next(iter(sizes.values()))
