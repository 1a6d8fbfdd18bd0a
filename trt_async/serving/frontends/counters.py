"""Counters in shared memory that all front ends read. Each front end has one element of a row."""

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
        #: For each front end: its bytes of the budget, its open connections, and how often it has
        #: polled the listener. The last is 0 for a front end that the others should not wait for.
        self.held, self.connections, self.turns = cast(list[MutableSequence[int]], rows)

    def clear(self, index: int) -> None:
        """Reset the counters of a front end that has died."""
        self.held[index] = self.connections[index] = self.turns[index] = 0
