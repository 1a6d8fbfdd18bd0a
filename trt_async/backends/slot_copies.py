"""The tables by which one launch copies every state tensor between a batch and its rows' slots.

A batch of 32 steps with 24 tensors would otherwise take 768 copies each way. There are two tables
of int64, both in device memory, so that a graph can replay the launch for any sequences:

- one ``SlotCopy`` for each tensor, which depends only on the batch's layout;
- ``COLUMNS`` numbers for each row, which are addresses and positions in that row's slot.
"""

from typing import NamedTuple

COLUMNS = 8
UNITS = (16, 4, 1)  # The numbers of bytes that can be moved at a time.


class SlotCopy(NamedTuple):
    """One row of a tensor is taken as ``[outer, inner, position, width]``, with ``width`` dense.

    In a slot it is ``[outer * inner, position, width]``. Position ``p`` of the batch goes with
    position ``p + first + row[shift_column]`` of the slot, and reads as zeros if that is negative.
    A row whose ``row[address_column]`` is 0 is skipped. Strides and offsets are in bytes.
    """

    to_slot: int
    unit: int
    units: int  # In one row.
    width: int  # In units.
    positions: int
    inner: int
    address: int  # Of the batch's first row.
    row_stride: int
    outer_stride: int
    inner_stride: int
    position_stride: int
    address_column: int
    slot_offset: int
    slot_stride: int  # From one ``outer * inner`` to the next.
    first: int
    shift_column: int
