"""How one launch moves the rows of every tensor between a batch and wherever they are.

A ``Move`` describes one tensor of the batch, and is baked into a graph. What differs from one batch
to the next is in a table of int64 in pinned memory: for each row, where it is and how long. The
table is stored column by column, and its columns count from 1. Column 0 is all zeros.
"""

from typing import NamedTuple

LARGEST_ROW = 1 << 31  # Bytes. The kernel counts in 32 bits.


class Move(NamedTuple):
    """One row of a tensor is taken as ``[outer, inner, position, width]``, with ``width`` dense.

    Outside the batch it is a dense ``[outer, inner, length, width]``, at ``offset`` from the
    address in the row's ``address_column``. A row whose address is 0 is skipped. Position ``p`` of
    the batch goes with position ``p + shift`` there, and reads as ``fill`` if there is no such
    position. ``length`` and ``shift`` each have the row's value in their column added to them.
    Sizes, strides and offsets are in bytes.
    """

    inward: int = 0
    outer: int = 0
    inner: int = 0
    positions: int = 0
    width: int = 0
    address: int = 0  # Of the batch's first row.
    row_stride: int = 0
    outer_stride: int = 0
    inner_stride: int = 0
    position_stride: int = 0
    address_column: int = 0
    length_column: int = 0
    shift_column: int = 0
    offset: int = 0
    length: int = 0
    shift: int = 0
    fill: int = 0  # Eight bytes, in which one element repeats.

    @property
    def row_size(self) -> int:
        return self.outer * self.inner * self.positions * self.width
