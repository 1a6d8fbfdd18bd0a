"""Joins calls' arrays into staging memory, and splits the results out again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InferenceError
from trt_async.events import Shape
from trt_async.tensors.call import CallPart
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import Padding, without_padding

Array = NDArray[Any]

#: Joins arrays into one contiguous array, as ``np.concatenate(pieces, out=out)`` does.
Concatenate = Callable[[list[Array], Array], object]

# NumPy lets go of the GIL for each array of over 500 elements that it copies. Beside a busy event
# loop, to get it back takes far longer than a small copy does.
_NUMPY_THRESHOLD = 500
_LARGEST_HELD = 1 << 15  # Bytes that are copied with the GIL held: a few microseconds' worth.


def _concatenate(pieces: list[Array], out: Array) -> None:
    np.concatenate(pieces, out=out)


def join(
    views: Sequence[Array],
    layout: Layout,
    parts: Sequence[CallPart],
    lengths: Padding | None,
    concatenate: Concatenate = _concatenate,
) -> None:
    """Fill the views of the inputs that are on the host."""
    call = parts[0][0]
    if call.form.fills is layout and not layout.device_inputs:
        for view, tensor in zip(views, call.tensors):  # noqa: B905 (strict costs time here)
            view[...] = tensor
        return
    for index, (view, slot) in enumerate(zip(views, layout.inputs.slots, strict=True)):
        if slot.name not in layout.device_inputs:
            fill = lengths.fill.get(slot.name) if lengths else None
            if slot.name in layout.joined:
                _join_rows(view, index, parts, fill, concatenate)
            else:  # The call is alone, or this is a setting that all the calls agree on.
                _pad(view, call.tensors[index], fill)


def _join_rows(
    view: Array, index: int, parts: Sequence[CallPart], fill: float | None, concatenate: Concatenate
) -> None:
    pieces = [
        call.tensors[index] if rows == call.rows else call.tensors[index][first : first + rows]
        for call, first, rows in parts
    ]
    end = sum([rows for _, _, rows in parts])
    if fill is None:
        concatenate(pieces, view[:end])
    else:
        view[:end], row = fill, 0
        for piece, (_, _, rows) in zip(pieces, parts, strict=True):
            view[row : row + rows][tuple(map(slice, piece.shape))] = piece
            row += rows
    if end < len(view):  # Spare rows repeat a real one, which the model is known to accept.
        view[end:] = view[end - 1]


def _pad(view: Array, tensor: Array, fill: float | None) -> None:
    if fill is not None:
        view[...] = fill
    view[tuple(map(slice, tensor.shape))] = tensor


def check_rows(name: str, shape: Shape, layout: Layout) -> None:
    """Check an output's batch axis on every run, because the load tried only a few shapes."""
    if layout.batched and shape[:1] != (layout.rows,):
        raise InferenceError(
            f"output {name!r} has the shape {shape} for a batch of {layout.rows} rows"
        )


def split(
    views: Sequence[Array], layout: Layout, parts: Sequence[CallPart], lengths: Padding | None
) -> None:
    """Give each call its own copies, because the staging memory is about to be reused."""
    call = parts[0][0]
    if call.form.fills is layout and not layout.batched:
        for view, name in zip(views, layout.host_outputs):  # noqa: B905 (strict costs time here)
            call.outputs[name] = view.copy()
        return
    for view, name in zip(views, layout.host_outputs, strict=True):
        check_rows(name, view.shape, layout)
        cuts, row, batched = lengths.cuts.get(name) if lengths else None, 0, layout.batched
        for call, first, rows in parts:
            own = view[row : (row := row + rows)] if batched else view
            if cuts and call.form.padding:
                own = without_padding(own, cuts, call.form.padding)
            if rows < call.rows:
                _whole(call.outputs, name, call.rows, own)[first : first + rows] = own
            elif own.size <= _NUMPY_THRESHOLD or own.nbytes > _LARGEST_HELD:
                call.outputs[name] = own.copy()
            else:
                call.outputs[name] = np.ndarray(own.shape, own.dtype, bytearray(own.tobytes()))


def _whole(outputs: dict[str, Array], name: str, rows: int, part: Array) -> Array:
    """The array that a split call's parts are joined in. Lanes may race to make it."""
    if name not in outputs:
        outputs.setdefault(name, np.empty((rows, *part.shape[1:]), part.dtype))
    return outputs[name]
