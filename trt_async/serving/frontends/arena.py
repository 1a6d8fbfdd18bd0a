"""Shared memory for one front end's large inputs, which the engine's process reads in place.

It is a file with no name, so it ends with the last process that has it, and does not count against
the size of /dev/shm. It is sparse: only pages that have been written cost memory. The front end
alone allocates, in blocks whose sizes are powers of two.
"""

import mmap
import os
from collections import defaultdict

SMALLEST = 4096  # Anything less is quicker to send through the socket.

Block = tuple[int, int]  # An offset and a size.

_MOST_WARM = 16 << 20  # Free blocks keep this many bytes of their pages, to save the page faults.


def new_file(budget: int) -> int | None:
    """Return the file's descriptor, or None on a system where inputs must go through the socket."""
    try:
        descriptor = os.memfd_create("trt-async-inputs")
    except (AttributeError, OSError):
        return None
    os.ftruncate(descriptor, min(2 * budget, 1 << 32))
    return descriptor


class Arena:
    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self._end = 0  # No block lies beyond this.
        self._taken = 0
        self._warm: defaultdict[int, list[int]] = defaultdict(list)  # Free offsets, by size.
        # Free offsets whose pages have been returned to the kernel.
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._warm_bytes = 0
        self._wanted: set[int] = set()  # The sizes that were asked for since the last trim.

    def take(self, nbytes: int) -> Block | None:
        """None means that there is no room."""
        size = max(1 << (nbytes - 1).bit_length(), mmap.PAGESIZE)
        self._wanted.add(size)
        if warm := self._warm[size]:
            self._warm_bytes -= size
            offset = warm.pop()
        elif cold := self._cold[size]:
            offset = cold.pop()
        elif self._end + size <= len(self.memory):
            offset = self._end
            self._end += size
        else:
            return None
        self._taken += 1
        return offset, size

    def give_back(self, block: Block) -> None:
        offset, size = block
        self._taken -= 1
        if self._warm_bytes + size <= _MOST_WARM:
            self._warm_bytes += size
            self._warm[size].append(offset)
        else:
            self._discard(offset, size)

    def trim(self) -> None:
        """Return the pages of every size that has not been asked for since the last call."""
        for size, warm in self._warm.items():
            while warm and size not in self._wanted:
                self._warm_bytes -= size
                self._discard(warm.pop(), size)
        self._wanted.clear()
        if not (self._taken or self._warm_bytes):
            self._cold.clear()
            self._end = 0

    def _discard(self, offset: int, size: int) -> None:
        self.memory.madvise(mmap.MADV_REMOVE, offset, size)
        self._cold[size].append(offset)
