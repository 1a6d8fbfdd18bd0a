"""The numbers that all front ends read, in shared memory. Each has one element of each row."""

import mmap
import os
import tempfile
from collections.abc import MutableSequence
from typing import cast

_ROWS = 3
_WIDTH = 8


def new_file(workers: int) -> int:
    """A descriptor of a file that has no name."""
    try:
        descriptor = os.memfd_create("trt-async-counters")
    except (AttributeError, OSError):
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, _ROWS * _WIDTH * workers)
    return descriptor


class Counters:
    def __init__(self, descriptor: int) -> None:
        numbers = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        workers = len(numbers) // _ROWS
        rows = [numbers[row * workers : (row + 1) * workers] for row in range(_ROWS)]
        #: Bytes of the budget, open connections, and how often it has looked at the listener.
        #: The last is 0 for a front end that the others should not wait for.
        self.held, self.connections, self.turns = cast(list[MutableSequence[int]], rows)

    def clear(self, index: int) -> None:
        """For a front end that is dead."""
        self.held[index] = self.connections[index] = self.turns[index] = 0
