"""How a sequence's state lies in its slot, and the copies between slots and a batch.

A step must leave no trace if it fails, so it writes only where the present state is not:

- State of a fixed shape has two places, and each step reads one and writes the other.
- So has state that slides. It lies at the end of its window, with its padding before it.
- Other growing state gets only its new positions, which count once the length has been advanced.
- State that is updated in place is too large to have twice. It alone is overwritten.

The mask is read from a run of ones in the slot, at an offset that follows from the length. A
constant lies as it was given, and is padded as it is read.
"""

import math
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import LARGEST_ROW, Move
from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.sequences.state import Carried, State
from trt_async.tensors.call import Slot
from trt_async.tensors.layout import ALIGNMENT

#: The first columns of a batch's table, which say where each sequence's state is.
COLUMNS = _FIXED_IN, _FIXED_OUT, _IN, _KEPT_IN, _OUT, _KEPT_OUT, _SHIFT, _LENGTH = range(1, 9)

Row = tuple[int, int, int, int, int, int, int, int]


class _Axes(NamedTuple):
    """A tensor as ``Move`` takes it. The width and the strides are in bytes."""

    outer: int
    inner: int
    positions: int
    width: int
    # For the batch axis, the outer axis, the inner axis and the positions.
    strides: tuple[int, int, int, int]


class Place(NamedTuple):
    """A dense tensor's place in a slot: ``pieces`` of ``width`` bytes, a ``pitch`` apart."""

    offset: int
    pitch: int
    width: int
    pieces: int


class SlotLayout:
    def __init__(self, signature: Signature, state: State) -> None:
        self.state = state
        self.overwrites = any(tensor.kind == "in place" for tensor in state.tensors)
        #: Whether a batch keeps anything of a sequence's in its row, from one step to the next.
        self.keeps_rows = self.overwrites or bool(state.constants.tensors)
        self._dtypes = {each.input: signature.inputs[each.input].dtype for each in state.supplied}
        #: A padding row may keep the cache that it last held, unless that could hold an index.
        self.spare_rows_keep = all(
            self._dtypes[each.input].kind not in "iu"
            for each in state.tensors
            if each.kind == "in place"
        )
        self._grows, self._window = state.grows, state.window
        self._offsets: dict[str, int] = {}
        self._places: dict[
            str, tuple[Shape, Place]
        ] = {}  # The latest, which most sequences repeat.
        self.size = 0
        for tensor in filter(_has_two_places, state.supplied):
            self._place(tensor)
        self._half, self.size = self.size, 2 * self.size
        for tensor in filterfalse(_has_two_places, state.supplied):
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
        if tensor.kind == "constant":
            return self.state.constants.longest
        if tensor.window:
            return tensor.window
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

    def row(self, slot: Slot, step: int, position: int, *, resident: bool, staying: bool) -> Row:
        """The row for a step. Steps count from 1.

        The constants and the in-place cache of a ``resident`` sequence are already in the batch.
        One that is ``staying`` takes its next step in the same job, so its cache is not copied out.
        """
        first = slot.address
        source, target = (first, first + self._half) if step % 2 else (first + self._half, first)
        shift = self.past_at(position) if self._grows else -position
        kept_in, kept_out = 0 if resident else first, 0 if staying else first
        return source, target, first, kept_in, first, kept_out, shift, slot.constants

    def past_at(self, position: int) -> int:
        """The positions that a bucket has to hold."""
        return min(position, self._window or position) if self._grows else 0

    def advance(
        self, columns: NDArray[np.int64], done: NDArray[np.int64], added: int, *, staying: Any
    ) -> None:
        """Turn rows, which are given column by column, into those of so many steps later."""
        source, target, first, kept_in, _, kept_out, shift, _ = columns
        swap = (target - source) * (done % 2)
        source += swap
        target -= swap
        kept_in[...], kept_out[...] = 0, np.where(staying, 0, first)
        shift += done * (added if self._grows else -added)
        if self._window:
            np.minimum(shift, self._window, out=shift)

    def spare_row(self, like: Row, *, resident: bool) -> Row:
        """The row for padding. It reads a real row's state, which is valid, and writes nothing."""
        source, _, address, _, _, _, shift, length = like
        return source, 0, address, 0 if resident else address, 0, 0, shift, length

    def inward(self, tensor: Carried, shape: Shape, address: int, past: int, added: int) -> Move:
        """Padding comes before the past, so that distances between real positions stay true."""
        move = self._move(tensor, self._axes(tensor, shape), address, inward=True)
        if _has_two_places(tensor):
            return move._replace(address_column=_FIXED_IN, shift=move.length - move.positions)
        if tensor.kind == "constant" and tensor.length_axis is not None:
            return move._replace(address_column=_KEPT_IN, length_column=_LENGTH, length=0)
        if tensor.length_axis is None:
            return move._replace(address_column=_KEPT_IN)
        first = -past if self._grows else self.state.longest - added
        return move._replace(address_column=_IN, shift_column=_SHIFT, shift=first)

    def outward(self, tensor: Carried, shape: Shape, address: int, past: int) -> Move:
        move = self._move(tensor, self._axes(tensor, shape), address, inward=False)
        if _has_two_places(tensor):
            return move._replace(address_column=_FIXED_OUT, shift=move.length - move.positions)
        if tensor.kind == "in place":
            return move._replace(address_column=_KEPT_OUT)
        return move._replace(
            positions=move.positions - past,
            address=address + past * move.position_stride,
            address_column=_OUT,
            shift_column=_SHIFT,
        )

    def _move(self, tensor: Carried, axes: _Axes, address: int, *, inward: bool) -> Move:
        offset, length = self._offsets[tensor.input], self._positions(tensor)
        return Move(inward, *axes[:4], address, *axes.strides, offset=offset, length=length)

    # What a slot begins with

    def ones(self) -> tuple[int, bytes, int] | None:
        """The mask's offset in a slot, the bytes of a 1 of its type, and how many 1s to write."""
        if (mask := self.state.mask) is None:
            return None
        one = np.ones((), self._dtypes[mask.input]).tobytes()
        return self._offsets[mask.input], one, self.state.longest

    def place_of(self, tensor: Carried, shape: Shape) -> Place:
        """Where a value of this shape goes, in a slot that has had no step."""
        if (known := self._places.get(tensor.input)) and known[0] == shape:
            return known[1]
        outer, inner, positions, width, _ = self._axes(tensor, shape)
        room = positions if tensor.kind == "constant" else self._positions(tensor)
        offset = self._offsets[tensor.input] + (room - positions if tensor.window else 0) * width
        place = Place(offset, room * width, positions * width, outer * inner)
        self._places[tensor.input] = shape, place
        return place


def _has_two_places(tensor: Carried) -> bool:
    return tensor.kind == "fixed" or tensor.window > 0
