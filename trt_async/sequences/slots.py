"""How a sequence's state lies in its slot, and the copies between slots and a batch.

A step must leave no trace if it fails, so it writes only where the present state is not:

- State of a fixed shape has two places, and each step reads one and writes the other.
- Growing state gets only its new positions, which count once the length has been advanced.
- State that is updated in place is too large to have twice. It alone is overwritten.

The mask is read from a run of ones in the slot, at an offset that follows from the length.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import LARGEST_ROW, Move
from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.sequences.state import Carried, State
from trt_async.tensors.layout import ALIGNMENT

#: The first columns of a batch's table, which say where each sequence's state is.
COLUMNS = _FIXED_IN, _FIXED_OUT, _IN, _IN_PLACE_IN, _OUT, _SHIFT = range(1, 7)

Row = tuple[int, int, int, int, int, int]


class _Axes(NamedTuple):
    """A tensor as ``Move`` takes it. The width and the strides are in bytes."""

    outer: int
    inner: int
    positions: int
    width: int
    # For the batch axis, the outer axis, the inner axis and the positions.
    strides: tuple[int, int, int, int]


class SlotLayout:
    def __init__(self, signature: Signature, state: State) -> None:
        self.state = state
        self.overwrites = any(tensor.kind == "in place" for tensor in state.tensors)
        self._dtypes = {each.input: signature.inputs[each.input].dtype for each in state.supplied}
        #: A padding row may keep the cache that it last held, unless that could hold an index.
        self.spare_rows_keep = all(
            self._dtypes[each.input].kind not in "iu"
            for each in state.tensors
            if each.kind == "in place"
        )
        self._grows = state.grows
        self._offsets: dict[str, int] = {}
        self.size = 0
        for tensor in (each for each in state.supplied if each.kind == "fixed"):
            self._place(tensor)
        self._half, self.size = self.size, 2 * self.size
        for tensor in (each for each in state.supplied if each.kind != "fixed"):
            self._place(tensor)
        self.size = max(self.size, ALIGNMENT)

    def _place(self, tensor: Carried) -> None:
        axes = self._axes(tensor, tensor.shape_for(1, self._positions(tensor)))
        size = math.prod(axes[:4])
        if size >= LARGEST_ROW:
            raise InvalidModel(
                f"state {tensor.input!r} takes {size:,} bytes for each sequence, and must be under "
                "2 GiB. Give it a shorter range."
            )
        self._offsets[tensor.input] = self.size
        self.size += size + -size % ALIGNMENT

    def _positions(self, tensor: Carried) -> int:
        if tensor.length_axis is None:
            return 1
        return self.state.longest * (1 if self._grows else 2)  # A cache's mask ends in zeros.

    def _axes(self, tensor: Carried, shape: Shape) -> _Axes:
        batch, length, itemsize = tensor.batch_axis, tensor.length_axis, self._itemsize(tensor)
        if batch is None:
            shape, batch, length = (1, *shape), 0, None if length is None else length + 1
        if length is None:
            shape, length = (*shape[: batch + 1], 1, *shape[batch + 1 :]), batch + 1
        low, high = sorted((batch, length))
        *strides, width = (
            math.prod(shape[axis:]) * itemsize
            for axis in (batch + 1, low, high, length + 1, high + 1)
        )
        row, outer, inner, position = strides
        counts = math.prod(shape[:low]), math.prod(shape[low + 1 : high]), shape[length]
        return _Axes(*counts, width, (row, outer, inner, position))

    def _itemsize(self, tensor: Carried) -> int:
        return self._dtypes[tensor.input].itemsize

    # Moves

    def row(self, address: int, step: int, position: int, *, resident: bool) -> Row:
        """The row for a step. Steps count from 1. A ``resident`` cache is already in the batch."""
        first, second = address, address + self._half
        source, target = (first, second) if step % 2 else (second, first)
        shift = position if self._grows else -position
        return source, target, address, 0 if resident else address, address, shift

    def spare_row(self, like: Row, *, resident: bool) -> Row:
        """The row for padding. It reads a real row's state, which is valid, and writes nothing."""
        source, _, address, _, _, shift = like
        return source, 0, address, 0 if resident else address, 0, shift

    def inward(self, tensor: Carried, shape: Shape, address: int, past: int, added: int) -> Move:
        """Padding comes before the past, so that distances between real positions stay true."""
        column = {"fixed": _FIXED_IN, "in place": _IN_PLACE_IN}.get(tensor.kind, _IN)
        first = -past if self._grows else self.state.longest - added
        return self._move(tensor, self._axes(tensor, shape), address, column, first, inward=True)

    def outward(self, tensor: Carried, shape: Shape, address: int, past: int) -> Move:
        axes, column = self._axes(tensor, shape), _FIXED_OUT if tensor.kind == "fixed" else _OUT
        if tensor.kind == "growing":
            axes = axes._replace(positions=axes.positions - past)
            address += past * axes.strides[-1]
        return self._move(tensor, axes, address, column, 0, inward=False)

    def _move(
        self, tensor: Carried, axes: _Axes, address: int, column: int, shift: int, *, inward: bool
    ) -> Move:
        has_length = tensor.length_axis is not None
        return Move(
            inward,
            *axes[:4],
            address,
            *axes.strides,
            address_column=column,
            shift_column=_SHIFT if has_length else 0,
            offset=self._offsets[tensor.input],
            length=self._positions(tensor),
            shift=shift if has_length else 0,
        )

    # What a slot begins with

    def ones(self) -> tuple[int, bytes, int] | None:
        """The mask's offset in a slot, the bytes of a 1 of its type, and how many 1s to write."""
        if (mask := self.state.mask) is None:
            return None
        one = np.ones((), self._dtypes[mask.input]).tobytes()
        return self._offsets[mask.input], one, self.state.longest

    def write(self, image: NDArray[np.uint8], initial: Mapping[str, NDArray[Any]]) -> None:
        """Write initial state into ``image``, a host copy of a slot that has had no step."""
        for tensor in self.state.tensors:
            if tensor.input in initial and (given := initial[tensor.input]).size:
                axes = self._axes(tensor, given.shape)
                data = given.reshape(-1).view(np.uint8)
                source = np.ndarray(axes[:4], np.uint8, data, strides=(*axes.strides[1:], 1))
                whole = (axes.outer, axes.inner, self._positions(tensor), axes.width)
                target = np.ndarray(whole, np.uint8, image, self._offsets[tensor.input])
                target[:, :, : axes.positions] = source
