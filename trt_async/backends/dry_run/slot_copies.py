"""What the kernel of ``nvidia/slot_copies.ptx`` does, in NumPy."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.slot_copies import COLUMNS, SlotCopy

View = Callable[[int, int], NDArray[np.uint8]]  # Of device memory, by its address and size.


def copy_slots(view: View, rows_at: int, rows: int, copies_at: int, copies: int) -> None:
    def table(address: int, count: int, columns: int) -> list[list[int]]:
        numbers = view(address, count * columns * 8).view(np.int64)
        return numbers.reshape(count, columns).tolist()

    for fields in table(copies_at, copies, len(SlotCopy._fields)):
        copy = SlotCopy(*fields)
        for index, row in enumerate(table(rows_at, rows, COLUMNS)):
            if row[copy.address_column] and copy.units:
                _copy_row(view, copy, index, row)


def _copy_row(view: View, copy: SlotCopy, index: int, row: list[int]) -> None:
    def box(address: int, positions: int, *strides: int) -> NDArray[np.uint8]:
        shape = (outer, copy.inner, positions, width)
        size = width + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=False))
        return np.ndarray(shape, np.uint8, view(address, size), strides=(*strides, 1))

    width, outer = copy.width * copy.unit, copy.units // (copy.inner * copy.positions * copy.width)
    strides = (copy.outer_stride, copy.inner_stride, copy.position_stride)
    batch = box(copy.address + index * copy.row_stride, copy.positions, *strides)
    shift = copy.first + row[copy.shift_column]
    absent = min(max(-shift, 0), copy.positions)
    batch[:, :, :absent] = 0
    if absent < copy.positions:
        start = row[copy.address_column] + copy.slot_offset + (shift + absent) * width
        strides = (copy.inner * copy.slot_stride, copy.slot_stride, width)
        slot, batch = box(start, copy.positions - absent, *strides), batch[:, :, absent:]
        np.copyto(*((slot, batch) if copy.to_slot else (batch, slot)))
