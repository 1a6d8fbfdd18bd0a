"""Counters in shared memory that all front ends read. Each front end has one element of a row."""

import mmap
from collections.abc import MutableSequence
from typing import cast

from trt_async.serving.frontends import arena

_ROWS = 5
_WIDTH = 8


def new_file(workers: int) -> int:
    return arena.new_file("counters", _ROWS * _WIDTH * workers)


class Counters:
    """With no ``descriptor`` they are private, and have one element to a row."""

    def __init__(self, descriptor: int | None = None) -> None:
        memory = bytearray(_ROWS * _WIDTH) if descriptor is None else mmap.mmap(descriptor, 0)
        numbers = memoryview(memory).cast("q")
        workers = len(numbers) // _ROWS
        rows = [numbers[row * workers : (row + 1) * workers] for row in range(_ROWS)]
        #: For each front end: its bytes of the budget, those of them that are only reserved, those
        #: of its empty segments, its open connections, and how often it has polled the listener.
        #: The last is 0 for a front end that the others should not wait for.
        self._rows = cast(list[MutableSequence[int]], rows)
        self.held, self.reserved, self.spare, self.connections, self.turns = self._rows

    def clear(self, index: int) -> None:
        """Reset the counters of a front end that has died."""
        for row in self._rows:
            row[index] = 0
