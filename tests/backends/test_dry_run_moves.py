"""The dry-run device's version of the kernel that gathers and scatters rows."""

import mmap

import numpy as np
import pytest

from trt_async.backends.dry_run.device import DryRunDevice
from trt_async.backends.dry_run.moves import move_rows
from trt_async.backends.moves import Move


@pytest.mark.parametrize("width", [16, mmap.PAGESIZE])
def test_rows_may_be_next_to_each_other_in_two_pinned_blocks(width):
    device, page = DryRunDevice(), mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    pages[:page], pages[page:] = 1, 2
    table = pages.ctypes.data + page + np.array([-width, 0], np.int64)
    batch, clock = np.zeros(2 * width, np.uint8), np.zeros(16, np.uint8)
    for block in (pages[:page], pages[page:], table.view(np.uint8), batch, clock):
        device.pinned[block.ctypes.data] = block
    move = Move(True, 1, 1, 1, width, batch.ctypes.data, width, address_column=1)
    move_rows(device.view, [move], table.ctypes.data, 2, clock.ctypes.data)
    assert batch.tolist() == [1] * width + [2] * width
