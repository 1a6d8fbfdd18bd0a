"""Joins requests' arrays into staging memory, and splits the results out again."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from trt_async.errors import InferenceError
from trt_async.events import Shape
from trt_async.runtime.requests import Request
from trt_async.tensors import copying
from trt_async.tensors.layout import Layout, Packing
from trt_async.tensors.padding import Padding, without_padding

Views = Sequence[NDArray[Any]]


def join(
    views: Views, layout: Layout, requests: Sequence[Request], lengths: Padding | None
) -> None:
    for index, (view, slot) in enumerate(zip(views, layout.inputs.slots, strict=True)):
        parts = [request.tensors[index] for request in requests]
        if not view.ndim:
            view[...] = parts[0]
            continue
        # As admitted: a caller that was cancelled may have changed its arrays since.
        counts = [request.form.rows for request in requests] if requests[1:] else [len(parts[0])]
        rows = sum(counts)
        if lengths and slot.name in lengths.fill:
            view[:rows] = lengths.fill[slot.name]
            row = 0
            for part, count in zip(parts, counts, strict=True):
                view[row : row + count][tuple(map(slice, part.shape))] = part
                row += count
        else:
            copying.concatenate(parts, view[:rows])
        if rows < len(view):  # Spare rows repeat a real one, which the model is known to accept.
            view[rows:] = view[rows - 1]


def check_rows(name: str, shape: Shape, layout: Layout) -> None:
    """The check at load tried a few shapes. This one sees them all."""
    rows = layout.inputs.slots[0].shape[0]
    if shape[:1] != (rows,):
        raise InferenceError(f"output {name!r} has the shape {shape} for a batch of {rows} rows")


def split(
    views: Views,
    outputs: Packing,
    layout: Layout,
    requests: Sequence[Request],
    lengths: Padding | None,
) -> None:
    """Give each request copies of its own, for the staging memory is about to be reused."""
    batched = requests[0].form.group is not None
    for request in requests:
        request.outputs = {}
    for view, slot in zip(views, outputs.slots, strict=True):
        if batched:
            check_rows(slot.name, slot.shape, layout)
        row = 0
        for request in requests:
            form = request.form
            own = view[row : row + form.rows] if batched else view
            if lengths and form.padding and slot.name in lengths.cuts:
                own = without_padding(own, lengths.cuts[slot.name], form.padding)
            request.outputs[slot.name] = copying.copy(own)
            row += form.rows
