"""What the kernel of ``nvidia/moves.ptx`` does, in NumPy."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from mmap import PAGESIZE

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import Move

View = Callable[[int, int], NDArray[np.uint8]]  # Of memory, by its address and size.


def move_rows(view: View, moves: Sequence[Move], table: int, rows: int, clock: int) -> None:
    def column(number: int) -> list[int]:
        start = table + (number - 1) * rows * 8
        return view(start, rows * 8).view(np.int64).tolist() if number else [0] * rows

    write_time(view, clock)
    for move in moves:
        addresses = column(move.address_column)
        if move.row_size == move.row_stride == move.width and not (
            move.length_column or move.shift_column
        ):
            _move_runs(view, move, addresses)
            continue
        columns = addresses, column(move.length_column), column(move.shift_column)
        for row, (address, length, shift) in enumerate(zip(*columns, strict=True)):
            if address and move.row_size:
                _move_row(view, move, row, address, move.length + length, move.shift + shift)
    write_time(view, clock + 8)


def write_time(view: View, address: int) -> None:
    view(address, 8).view(np.int64).fill(time.perf_counter_ns())


def _move_runs(view: View, move: Move, addresses: list[int]) -> None:
    """Dense rows that follow each other on both sides go in one copy, which is far quicker.

    A row at the start of a page begins a new run, since it may be in another pinned block.
    """
    size, first = move.width, 0
    for end, (last, following) in enumerate(pairwise([*addresses, 0]), 1):
        if not last or following != last + size or following % PAGESIZE == 0:
            if last and (total := (end - first) * size):
                near = view(move.address + first * size, total)
                far = view(addresses[first] + move.offset, total)
                np.copyto(*((near, far) if move.inward else (far, near)))
            first = end


def _move_row(view: View, move: Move, row: int, address: int, length: int, shift: int) -> None:
    shape = (move.outer, move.inner, move.positions, move.width)
    strides = (move.outer_stride, move.inner_stride, move.position_stride, 1)
    size = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    near = np.ndarray(shape, np.uint8, view(move.address + row * move.row_stride, size), 0, strides)
    first, end = max(-shift, 0), min(length - shift, move.positions)
    if move.inward and (first or end < move.positions):
        near[...] = np.resize(np.array([move.fill]).view(np.uint8), move.width)
    if first < end:
        whole = view(address + move.offset, move.outer * move.inner * length * move.width)
        far = whole.reshape(*shape[:2], length, move.width)[:, :, first + shift : end + shift]
        np.copyto(*((near[:, :, first:end], far) if move.inward else (far, near[:, :, first:end])))
